from pathlib import Path
from typing import Annotated, Literal

from cyclopts import Parameter, validators


def run(
    *history: Path,
    out: Path,
    top: Annotated[int, Parameter(validator=validators.Number(gte=1, lte=200))] = 20,
    config: Path | None = None,
    report: Path | None = None,
    budget: str = "10m",
    evaluations: Annotated[int, Parameter(validator=validators.Number(gte=1))] = 2000,
    target: Literal["mob6", "mob3", "mob1", "draw_90", "draw_30", "credit"] | None = None,
    reward: Literal["gain", "iv"] = "iv",
    seed: Annotated[int, Parameter(validator=validators.Number(gte=0, lt=2**32))] = 0,
    overwrite: bool = False,
) -> None:
    """Find velocity features that add to the present ones, and write them all as a config file.

    Ctrl-C ends the search early and keeps the best result so far. A second Ctrl-C gives up.

    Parameters
    ----------
    history
        One or more history folders, read as one.
    out
        The config file to write.
    top
        The most features to add, ratios' parts included.
    config
        A config file. Its labels and exclusions apply, and it is copied to the output. The present features are
        its own, or else the default set.
    report
        The HTML report to write. By default it is beside the output, ending in .html.
    budget
        When to stop early, such as 90s or 10m. A bare number is seconds.
    evaluations
        How many distinct candidates the agent evaluates. Random search, its baseline, gets as many.
    target
        The label to predict. By default, the first of the choices that has enough mature labels.
    reward
        What a candidate earns: what it adds to the present model, or its own information value.
    seed
        The same seed gives the same features, unless the search is stopped early.
    overwrite
        Replace the outputs if they exist.
    """
    import signal
    import threading

    from lendstream._util.atomic_write import atomic_write
    from lendstream._util.progress import notice
    from lendstream.api import modelling
    from lendstream.config import load_config
    from lendstream.errors import UserError
    from lendstream.history.reader import History
    from lendstream.times import SECOND_MS, parse_duration

    if not history:
        raise UserError("name at least one HISTORY folder, such as: lendstream search history --out found.toml")
    try:
        budget_seconds = parse_duration(f"{budget}s" if budget.isdigit() else budget) / SECOND_MS
    except ValueError as error:
        raise UserError(f"--budget: {error}") from None
    report = report or out.with_suffix(".html")
    if report.resolve() == out.resolve():
        raise UserError(f"the config file and the report would both be {out}. Name another with --out or --report.")
    settings, stop = load_config(config), threading.Event()

    def finish_early(*_: object) -> None:
        signal.signal(signal.SIGINT, signal.default_int_handler)
        stop.set()

    with atomic_write(out, overwrite=overwrite) as draft, atomic_write(report, overwrite=overwrite) as report_draft:
        events = History.open(*history)
        previous_handler = signal.signal(signal.SIGINT, finish_early)
        try:
            found = modelling.search(
                events,
                settings,
                top=top,
                budget=budget_seconds,
                evaluations=evaluations,
                target=target,
                reward=reward,
                seed=seed,
                stop=stop,
            )
        finally:
            signal.signal(signal.SIGINT, previous_handler)
        found.save(draft)
        found.report.save(report_draft)
    notice("\n".join([*found.notes, f"Wrote {out} and its report, {report}"]))
