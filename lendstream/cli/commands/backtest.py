from contextlib import nullcontext
from datetime import date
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
    from lendstream.api import backtesting
    from lendstream.history.reader import History

    with atomic_write(swaps, overwrite=overwrite) if swaps else nullcontext() as draft:
        events = History.open(history, *more_histories)
        result = backtesting.backtest(
            events, bundle, config, baseline_bundle=baseline_bundle, baseline_config=baseline_config, since=since
        )
        if draft:
            result.swaps.write_parquet(draft)
    print(msgspec.json.encode(result.figures).decode() if json else result)
