"""Where people leave the application form."""

from dataclasses import dataclass

import polars as pl

from lendstream.events.outputs import MAX_JOURNEY_STEPS
from lendstream.services.monitor.database import LAST_STEP, MonitorStore
from lendstream.services.monitor.trimming import Sample

WINDOW_JOURNEYS = 5000
_ACTIONS_SHOWN = 60
_JOURNEY = ["person", "application_id"]


@dataclass(frozen=True)
class FormStep:
    action: str
    # The journeys that have this action, and those that were left with it as their last.
    reached: int
    left: int


@dataclass(frozen=True)
class Form:
    """The latest journeys that have ended: submitted, abandoned, or silent for `silence_ms`."""

    journeys: int
    left: int
    # Those left after the last action that is scored, so that it is not known where.
    left_unseen: int
    silence_ms: int
    # In the order in which journeys first come to them, on average.
    steps: list[FormStep]


def measure_form(store: MonitorStore, sample: Sample, silence_ms: int) -> Form:
    latest = sample.journeys.filter(pl.col("first_ms") >= store.kept_from_ms).top_k(
        WINDOW_JOURNEYS, by=["first_ms", *_JOURNEY]
    )
    source = f"dropoff_scores WHERE {store.sampled} AND time >= ? GROUP BY person, application_id"
    ids: dict[str, type] = {"person": int, "application_id": str, "action": str, "step": int}
    from_ms = latest["first_ms"].min() or 0
    firsts = store.table(ids, f"(SELECT *, min(step) FROM {source}, action)", from_ms)
    lasts = store.table(ids, f"(SELECT *, {LAST_STEP} FROM {source})", from_ms)
    submissions = sample.applications, sample.outcomes.filter(outcome="submitted")
    submitted = pl.concat(table.select(_JOURNEY) for table in submissions).unique().with_columns(submitted=True)
    abandoned = sample.outcomes.filter(outcome="abandoned").select(_JOURNEY).unique().with_columns(abandoned=True)
    journeys = (
        latest.join(lasts, on=_JOURNEY)
        .join(submitted, on=_JOURNEY, how="left")
        .join(abandoned, on=_JOURNEY, how="left")
        .filter(pl.col("submitted") | pl.col("abandoned") | (pl.col("last_ms") <= store.now_ms - silence_ms))
    )
    left = journeys.filter(pl.col("submitted").is_null())
    seen = left.filter(pl.col("step") < MAX_JOURNEY_STEPS)
    steps = (
        firsts.join(journeys, on=_JOURNEY, how="semi")
        .group_by("action")
        .agg(reached=pl.len(), position=pl.mean("step"))
        .top_k(_ACTIONS_SHOWN, by=["reached", "action"])
        .join(seen.group_by("action").agg(left=pl.len()), on="action", how="left")
        .sort("position", "action")
        .select("action", "reached", pl.col("left").fill_null(0))
    )
    return Form(
        len(journeys), len(left), len(left) - len(seen), silence_ms, [FormStep(**row) for row in steps.to_dicts()]
    )
