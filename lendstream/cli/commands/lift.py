from pathlib import Path
from typing import Annotated

from cyclopts import Parameter, validators


def run(
    history: Path,
    /,
    *more_histories: Path,
    interventions: Path | None = None,
    config: Path | None = None,
    detect: Annotated[float, Parameter(validator=validators.Number(gte=0.01, lte=50))] = 3.0,
    include_replayed: bool = False,
    json: bool = False,
) -> None:
    """Measure what interventions achieve: completion in the contact arm against the holdout.

    Parameters
    ----------
    history
        A history that holds the interventions and what followed them.
    more_histories
        Further histories, read as one with the first.
    interventions
        A .jsonl or .parquet file of interventions that the history lacks.
    config
        A config file, whose labels section says how long outcomes take.
    detect
        The smallest lift worth finding, in percentage points. It sets how many people are enough.
    include_replayed
        Also count a replay's interventions. They reach nobody, so the arms should come out alike.
    json
        Print the report as JSON.
    """
    import msgspec

    from lendstream.analysis.lift import describe_lift, measure_lift
    from lendstream.config import load_config
    from lendstream.history.reader import History

    settings = load_config(config)
    report = measure_lift(
        History.open(history, *more_histories),
        settings,
        interventions,
        smallest_lift=detect / 100,
        include_replayed=include_replayed,
    )
    print(msgspec.json.encode(report).decode() if json else describe_lift(report))
