"""The lender's own figures: decisions, the final approval rate, and how far people get from a journey to a loan."""

from dataclasses import dataclass
from itertools import pairwise
from typing import get_args

import numpy as np
import polars as pl

from lendstream.events.final_decision import is_override
from lendstream.events.outputs import Decision
from lendstream.services.monitor.database import MonitorStore
from lendstream.services.monitor.drift import change_points
from lendstream.services.monitor.erased import Erasure, add_totals, stand_ins
from lendstream.services.monitor.trimming import Sample
from lendstream.services.monitor.windows import WINDOW_ROWS, erased_in_window, latest_rows
from lendstream.times import DAY_MS, NEVER

# With enough decisions any wobble is significant. A smaller step than this is not reported.
LEAST_STEP = 0.05
# A small lender needs months to show a change at all.
RECENT_FOR_MS, RECENT_FOR_DECISIONS = 30 * DAY_MS, 2000
_CHART_POINTS = 36
_LEAST_POINT_ROWS = 50
_APPLICATION = ["person", "application_id"]
_PERIODS_DAYS = (7, 30, 90, None)
_ROUTES, _STAGES = ("journey", "direct"), ("started", "submitted", "approved", "drawn")
_LOAN_OUTCOMES = ["drawn", "overdue", "repaid"]


@dataclass(frozen=True)
class Stretch:
    """A run of consecutive decisions."""

    from_ms: int
    until_ms: int
    rate: float
    decisions: int


@dataclass(frozen=True)
class Approvals:
    """The approval rate over time. A change of credit policy moves no input, and shows only here."""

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


@dataclass(frozen=True)
class DecisionMix:
    """Lendstream's own decisions on the latest applications, and how often the lender's final decision differs."""

    counts: dict[str, int]
    # Of the approvals and declines: those that have a final decision, and those where it goes the other way.
    settled: int
    overrides: int
    override_rate: float | None


def measure_decisions(store: MonitorStore) -> DecisionMix:
    ours = _decided(latest_rows(store, "credit_scores", "decision", str), _final_decisions(store))
    erased = erased_in_window(store, "decisions", {"decision": str, "outcome": str}, "credit_scores", ours["time"])
    ours = pl.concat([ours, erased]).sort("time", maintain_order=True).tail(WINDOW_ROWS)
    pairs = ours.filter(pl.col("decision") != "refer").drop_nulls("outcome")
    overrides = sum(map(is_override, pairs["decision"], pairs["outcome"]))
    counts = {decision: int((ours["decision"] == decision).sum()) for decision in get_args(Decision)}
    return DecisionMix(counts, len(pairs), overrides, overrides / len(pairs) if len(pairs) else None)


def _decided(scores: pl.DataFrame, finals: pl.DataFrame) -> pl.DataFrame:
    """Each score's `time` and `decision`, and its final `outcome` if it has one."""
    both = scores.rename({"applicant_id": "person"}).join(finals, on=_APPLICATION, how="left", maintain_order="left")
    return both.select("time", "decision", "outcome")


def _final_decisions(store: MonitorStore, rows: str = "true") -> pl.DataFrame:
    decisions = store.table(
        {"time": int, "person": int, "application_id": str, "outcome": str},
        f"outcomes WHERE outcome IN ('approved', 'rejected') AND {store.fair} AND {rows}",
    ).sort("time", "person", "outcome", "application_id")
    # An application that was decided again counts once, by its last decision.
    return decisions.unique(_APPLICATION, keep="last", maintain_order=True)


def measure_approvals(store: MonitorStore, expected_rate: float | None) -> Approvals:
    decisions = _final_decisions(store).select("time", "outcome")
    erased = stand_ins(store, "final decisions", {"outcome": str}, decisions["time"])
    decisions = pl.concat([decisions, erased]).sort("time", maintain_order=True)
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


@dataclass(frozen=True)
class Funnel:
    """How many attempts reached each stage."""

    # Of what started in the last so many days, or since rows began to expire.
    days: int | None
    # Started, submitted, approved and drawn. An application that came with no journey is counted apart.
    with_journey: list[int]
    without_journey: list[int]


def measure_funnels(store: MonitorStore, sample: Sample) -> list[Funnel]:
    """Once the store has had to sample, the counts are scaled up from the sample."""
    stages = _stages_reached(sample)
    stages = pl.concat([stages, stand_ins(store, "funnel", {"name": str}, stages["time"], sampled=True)])

    def funnel(days: int | None) -> Funnel:
        from_ms = max(store.kept_from_ms, store.facts.clock_ms - days * DAY_MS if days else -NEVER)
        counts = dict(stages.filter(pl.col("time") > from_ms).group_by("name").len().iter_rows())
        routes = ([round(counts.get(f"{route} {stage}", 0) / sample.share) for stage in _STAGES] for route in _ROUTES)
        return Funnel(days, *routes)

    return list(map(funnel, _PERIODS_DAYS))


def _stages_reached(sample: Sample) -> pl.DataFrame:
    """A row for each stage of each attempt: the attempt's first `time`, and a `name`."""
    outcome = pl.col("outcome")
    fates = (
        sample.outcomes.sort("time", "event_id")
        .group_by(_APPLICATION)
        .agg(
            decision=outcome.filter(outcome.is_in(["approved", "rejected"])).last(),
            drawn=outcome.is_in(_LOAN_OUTCOMES).any(),
        )
    )
    attempts = (
        sample.applications.group_by(_APPLICATION)
        .agg(submitted_ms=pl.min("time"))
        .join(_journey_starts(sample), on=_APPLICATION, how="full", coalesce=True)
        .join(fates, on=_APPLICATION, how="left")
    )
    started, submitted = pl.col("first_ms").is_not_null(), pl.col("submitted_ms").is_not_null()
    approved = pl.col("drawn") | (pl.col("decision") == "approved")
    stages = started, submitted, submitted & approved, submitted & pl.col("drawn")
    return pl.concat(
        attempts.filter(took & reached)
        .with_columns(time=pl.coalesce("first_ms", "submitted_ms"), name=pl.lit(f"{route} {stage}"))
        .select("time", "name")
        for route, took in zip(_ROUTES, (started, ~started), strict=True)
        for stage, reached in zip(_STAGES, stages, strict=True)
    )


def _journey_starts(sample: Sample) -> pl.DataFrame:
    """Each attempt's `first_ms`. A visit belongs to the application that ended it, whose time its outcome has."""
    applications = sample.applications.group_by("person", "time").agg(led_to=pl.min("application_id"))
    visits = sample.outcomes.filter(outcome="submitted").join(applications, on=["person", "time"])
    return (
        sample.journeys.join(visits.group_by(_APPLICATION).agg(pl.min("led_to")), on=_APPLICATION, how="left")
        .group_by("person", application_id=pl.coalesce("led_to", "application_id"))
        .agg(pl.min("first_ms"))
    )


def count_erased(store: MonitorStore, erasure: Erasure) -> None:
    finals = _final_decisions(store, erasure.rows)
    add_totals(store, "final decisions", finals.select("time", "outcome"))
    add_totals(
        store, "decisions", _decided(latest_rows(store, "credit_scores", "decision", str, rows=erasure.rows), finals)
    )
    add_totals(store, "funnel", _stages_reached(Sample(store, erasure.rows)), sampled=True)
