"""Watches the approval rate. A change of credit policy moves no input, and shows only here."""

from dataclasses import dataclass
from itertools import pairwise

import numpy as np
import polars as pl

from lendstream.services.monitor.changes import change_points
from lendstream.services.monitor.store import MonitorStore
from lendstream.times import DAY_MS

# With enough decisions any wobble is significant. A smaller step than this is not reported.
LEAST_STEP = 0.05
# A small lender needs months to show a change at all.
RECENT_FOR_MS, RECENT_FOR_DECISIONS = 30 * DAY_MS, 2000
_CHART_POINTS = 36
_LEAST_POINT_ROWS = 50


@dataclass(frozen=True)
class Stretch:
    from_ms: int
    until_ms: int
    rate: float
    decisions: int


@dataclass(frozen=True)
class Approvals:
    # The stretches between changes, oldest first.
    regimes: list[Stretch]
    # Equal numbers of decisions, for the chart.
    points: list[Stretch]
    # The mean `p_approve` of the latest scores.
    expected_rate: float | None
    # The last change is recent, or the model still expects another rate.
    drifted: bool
    # Whether the model expects another rate than the latest.
    unexpected: bool = False


def measure_approvals(store: MonitorStore, expected_rate: float | None) -> Approvals:
    decisions = store.table(
        {"time": int, "person": int, "application_id": str, "outcome": str},
        f"outcomes WHERE outcome IN ('approved', 'rejected') AND {store.fair}",
    ).sort("time", "person", "outcome", "application_id")
    # An application that was decided again counts once, by its last decision.
    decisions = decisions.unique(["person", "application_id"], keep="last", maintain_order=True)
    if decisions.is_empty():
        return Approvals([], [], expected_rate, drifted=False)
    times_ms = decisions["time"]
    approved = (decisions["outcome"] == "approved").cast(pl.Float64).to_numpy()

    def stretches(bounds: list[int]) -> list[Stretch]:
        return [
            Stretch(times_ms[start], times_ms[stop - 1], float(approved[start:stop].mean()), stop - start)
            for start, stop in pairwise(bounds)
        ]

    bounds = [0, *change_points(approved), len(approved)]
    regimes = stretches(bounds)
    while (steps := np.abs(np.diff([regime.rate for regime in regimes]))).size and steps.min() < LEAST_STEP:
        del bounds[steps.argmin() + 1]
        regimes = stretches(bounds)
    point_count = min(_CHART_POINTS, max(1, len(approved) // _LEAST_POINT_ROWS))
    points = stretches([len(approved) * number // point_count for number in range(point_count + 1)])
    is_recent = (
        store.facts.clock_ms - regimes[-1].from_ms < RECENT_FOR_MS or regimes[-1].decisions < RECENT_FOR_DECISIONS
    )
    is_unexpected = expected_rate is not None and abs(regimes[-1].rate - expected_rate) >= LEAST_STEP
    return Approvals(
        regimes,
        points,
        expected_rate,
        drifted=len(regimes) > 1 and (is_recent or is_unexpected),
        unexpected=is_unexpected,
    )
