from datetime import UTC, date, datetime, time
from pathlib import Path


def run(
    *,
    out: Path,
    applicants: int = 5000,
    seed: int = 0,
    days: int = 730,
    end: date = date(2025, 12, 31),
    steady: bool = False,
    overwrite: bool = False,
) -> None:
    """Write a synthetic lender's history, about 100 events per applicant.

    What a lender never sees, such as what the rejected would have done, goes beside it in OUT.truth.

    Parameters
    ----------
    out
        The history folder to write.
    applicants
        How many people apply.
    seed
        The same seed and options give the same history.
    days
        For how many days people apply. Under a year leaves few loans old enough to label.
    end
        The history ends as this day begins, in UTC.
    steady
        Keep one approval policy throughout, instead of changing it midway.
    overwrite
        Replace OUT and OUT.truth if they exist.
    """
    from lendstream._util.progress import notice
    from lendstream.simulator.lender import simulate
    from lendstream.simulator.lender.truth import truth_folder
    from lendstream.times import to_ms

    end_ms = to_ms(datetime.combine(end, time(), UTC))
    simulate(applicants, seed, out, days=days, end_ms=end_ms, steady=steady, overwrite=overwrite)
    notice(f"Wrote the history of {applicants:,} applicants to {out}, and its truth to {truth_folder(out)}.")
