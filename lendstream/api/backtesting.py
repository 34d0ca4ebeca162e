"""Shows what another bundle or policy would have changed on a history."""

import html
from dataclasses import dataclass

import polars as pl

from lendstream.analysis import backtest as analysis
from lendstream.api.arguments import (
    ConfigLike,
    HistoryLike,
    PathLike,
    TimeLike,
    as_config,
    as_history,
    as_time_ms,
)
from lendstream.models.bundle import Bundle, as_bundle


@dataclass(frozen=True, repr=False)
class Backtest:
    """What a candidate would have changed. It prints as the `backtest` command's report."""

    figures: analysis.BacktestReport
    swaps: pl.DataFrame
    """The applications whose decision changes."""

    def __repr__(self) -> str:
        return analysis.describe_backtest(self.figures)

    def _repr_html_(self) -> str:
        return f"<pre>{html.escape(repr(self))}</pre>"


def backtest(
    history: HistoryLike,
    bundle: Bundle | PathLike,
    config: ConfigLike = None,
    *,
    baseline_bundle: Bundle | PathLike | None = None,
    baseline_config: ConfigLike = None,
    since: TimeLike | None = None,
) -> Backtest:
    """Compares a bundle and a policy with what really happened, or with a baseline bundle, config or both.

    By default it counts from where the bundles' training history ends.

    >>> policy = {"policy": {"cutoffs": {"approve_below": 0.1, "decline_from": 0.2}}}
    >>> result = ls.backtest("history", "earlier", policy)
    >>> result.figures.in_sample
    False
    >>> result
    Baseline: ...Swapped decisions: ...
    """
    model, settings, baseline = as_bundle(bundle), as_config(config), None
    if baseline_bundle is not None or baseline_config is not None:
        baseline = (
            as_bundle(baseline_bundle or model),
            settings if baseline_config is None else as_config(baseline_config),
        )
    since_ms = None if since is None else as_time_ms(since)
    return Backtest(*analysis.backtest(as_history(history), (model, settings), baseline, since_ms))
