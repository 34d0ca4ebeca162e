"""How far people get, from starting a journey to drawing the money."""

from dataclasses import dataclass

import polars as pl

from lendstream.services.monitor.sample import Sample
from lendstream.times import DAY_MS, NEVER

_PERIODS_DAYS = (7, 30, 90, None)
_LOAN_OUTCOMES = ["drawn", "overdue", "repaid"]


@dataclass(frozen=True)
class Funnel:
    # Of what started in the last so many days, or since rows began to expire.
    days: int | None
    # Started, submitted, approved and drawn. An application that came with no journey is counted apart.
    with_journey: list[int]
    without_journey: list[int]


def measure_funnels(sample: Sample, clock_ms: int, kept_from_ms: int) -> list[Funnel]:
    """Once the store has had to sample, the counts are scaled up from the sample."""
    outcome = pl.col("outcome")
    fates = (
        sample.outcomes.sort("time", "event_id")
        .group_by("application_id")
        .agg(
            decision=outcome.filter(outcome.is_in(["approved", "rejected"])).last(),
            drawn=outcome.is_in(_LOAN_OUTCOMES).any(),
        )
    )
    attempts = (
        sample.applications.group_by("application_id")
        .agg(submitted_ms=pl.min("time"))
        .join(sample.journeys, on="application_id", how="full", coalesce=True)
        .join(fates, on="application_id", how="left")
    )
    started, submitted = pl.col("first_ms").is_not_null(), pl.col("submitted_ms").is_not_null()
    approved = pl.col("drawn") | (pl.col("decision") == "approved")
    stages = started, submitted, submitted & approved, submitted & pl.col("drawn")

    def counts(days: int | None, route: pl.Expr) -> list[int]:
        recent = pl.coalesce("first_ms", "submitted_ms") > max(
            kept_from_ms, clock_ms - days * DAY_MS if days else -NEVER
        )
        found = attempts.filter(recent & route).select(stage.sum().alias(str(at)) for at, stage in enumerate(stages))
        return [round(count / sample.share) for count in found.row(0)]

    return [Funnel(days, counts(days, started), counts(days, ~started)) for days in _PERIODS_DAYS]
