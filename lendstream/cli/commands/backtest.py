from contextlib import nullcontext
from datetime import UTC, date, datetime, time
from pathlib import Path


def run(
    history: Path,
    /,
    *more_histories: Path,
    bundle: Path,
    config: Path | None = None,
    baseline_bundle: Path | None = None,
    baseline_config: Path | None = None,
    since: date | None = None,
    swaps: Path | None = None,
    overwrite: bool = False,
    json: bool = False,
) -> None:
    """Show what another bundle or policy would have changed: volumes, precision and swapped decisions.

    The baseline is what really happened, unless a baseline bundle or config is named.

    Parameters
    ----------
    history
        The history to replay.
    more_histories
        Further histories, read as one with the first.
    bundle
        The candidate's models.
    config
        The candidate's policy.
    baseline_bundle
        The baseline's models. With only --baseline-config, they are the candidate's.
    baseline_config
        The baseline's policy. With only --baseline-bundle, it is the candidate's.
    since
        Count only from this day (UTC). By default, from where the bundles' training data ends.
    swaps
        A Parquet file to write, with each application whose decision changes.
    overwrite
        Replace that file if it exists.
    json
        Print the report as JSON.
    """
    import msgspec

    from lendstream._util.atomic_write import atomic_write
    from lendstream.analysis.backtest import backtest, describe_backtest
    from lendstream.config import load_config
    from lendstream.history.reader import History
    from lendstream.models.bundle import Bundle
    from lendstream.times import to_ms

    candidate, baseline = (Bundle.load(bundle), load_config(config)), None
    if baseline_bundle or baseline_config:
        baseline = Bundle.load(baseline_bundle or bundle), load_config(baseline_config or config)
    since_ms = to_ms(datetime.combine(since, time(), UTC)) if since else None
    with atomic_write(swaps, overwrite=overwrite) if swaps else nullcontext() as draft:
        report, swapped = backtest(History.open(history, *more_histories), candidate, baseline, since_ms)
        if draft:
            swapped.write_parquet(draft)
    print(msgspec.json.encode(report).decode() if json else describe_backtest(report))
