"""Where people leave the application form."""

from dataclasses import dataclass

import polars as pl

from lendstream.events.outputs import MAX_JOURNEY_STEPS
from lendstream.services.monitor.database import LAST_STEP, MonitorStore, person_of
from lendstream.services.monitor.erased import Erasure, add_totals, stand_ins
from lendstream.services.monitor.trimming import Sample
from lendstream.times import NEVER

WINDOW_JOURNEYS = 5000
_ACTIONS_SHOWN = 60
_JOURNEY = ["person", "application_id"]
_ACTION: dict[str, type] = {"person": int, "application_id": str, "action": str, "time": int}
# An action's name may hold personal text, so an erased person's are kept as hashes that are too short to name one.
_HASHES = 2**20


@dataclass(frozen=True)
class FormStep:
    action: str
    # The journeys that have this action, and those that were left with it as their last.
    reached: int
    left: int


@dataclass(frozen=True)
class Form:
    """The latest journeys that have ended: submitted, abandoned, erased, or silent for `silence_ms`."""

    journeys: int
    left: int
    # Those left at an action that is not known, as when Kafka deleted it unread, or that is too rare to be listed.
    left_unseen: int
    silence_ms: int
    # In the order in which journeys first come to them, on average.
    steps: list[FormStep]


def measure_form(store: MonitorStore, sample: Sample, silence_ms: int) -> Form:
    latest = sample.journeys.filter(pl.col("first_ms") >= store.kept_from_ms).top_k(
        WINDOW_JOURNEYS, by=["first_ms", *_JOURNEY]
    )
    journeys, reached = _ended(store, sample, latest, store.now_ms - silence_ms)
    in_window = pl.col("time") >= (latest["first_ms"].min() if len(latest) == WINDOW_JOURNEYS else -NEVER)
    starts_ms = sample.journeys["first_ms"]
    erased = stand_ins(store, "form ends", {"has_left": bool, "hash": int}, starts_ms, sampled=True).filter(in_window)
    erased_reached = stand_ins(store, "form steps", {"hash": int}, starts_ms, sampled=True).filter(in_window)
    steps = (
        reached.group_by("action")
        .agg(reached=pl.len(), position=pl.mean("position"))
        .top_k(_ACTIONS_SHOWN, by=["reached", "action"])
        .join(journeys.filter("has_left").group_by("action").agg(left=pl.len()), on="action", how="left")
        .pipe(_hashed)
        .join(erased_reached.group_by("hash").agg(erased=pl.len()), on="hash", how="left")
        .join(erased.filter("has_left").group_by("hash").agg(erased_left=pl.len()), on="hash", how="left")
        .sort("position", "action")
        .select("action", reached=pl.sum_horizontal("reached", "erased"), left=pl.sum_horizontal("left", "erased_left"))
    )
    left = len(journeys.filter("has_left")) + len(erased.filter("has_left"))
    return Form(
        journeys=len(journeys) + len(erased),
        left=left,
        left_unseen=left - int(steps["left"].sum()),
        silence_ms=silence_ms,
        steps=[FormStep(**row) for row in steps.to_dicts()],
    )


def count_erased(store: MonitorStore, erasure: Erasure) -> None:
    """An erasure ends a journey for good."""
    sample = Sample(store, erasure.rows)
    journeys, reached = _ended(store, sample, sample.journeys, NEVER)
    ends = journeys.with_columns(action=pl.when("has_left").then("action"))
    add_totals(store, "form ends", _hashed(ends).select("has_left", "hash", time="first_ms"), sampled=True)
    add_totals(store, "form steps", _hashed(reached).select("hash", time="first_ms"), sampled=True)


def _hashed(rows: pl.DataFrame) -> pl.DataFrame:
    hashes = [None if action is None else person_of(action) % _HASHES for action in rows["action"]]
    return rows.with_columns(hash=pl.Series(hashes, dtype=pl.Int64))


def _ended(
    store: MonitorStore, sample: Sample, journeys: pl.DataFrame, silent_since_ms: int
) -> tuple[pl.DataFrame, pl.DataFrame]:
    """Those of the journeys that have ended, with `has_left` and the last `action`; and the actions that each reached.

    The scores give the first actions, even of journeys whose activity Kafka deleted before the monitor started.
    """
    people = str(journeys["person"].unique().to_list())
    theirs = "person IN (SELECT value FROM json_each(?))"
    scores = f"dropoff_scores WHERE {theirs} GROUP BY person, application_id"
    scored = store.table(_ACTION | {"step": int}, f"(SELECT *, min(step) FROM {scores}, action)", people)
    last_scored = store.table(_ACTION | {"step": int}, f"(SELECT *, {LAST_STEP} FROM {scores})", people)
    last_seen = store.table(_ACTION, f"journeys WHERE {theirs}", people)
    seen = store.table(
        _ACTION,
        "(SELECT person, application_id, key AS action, value AS time "
        f"FROM (SELECT * FROM journeys WHERE {theirs}), json_each(reached))",
        people,
    )
    submissions = (
        table.select(*_JOURNEY, "time") for table in (sample.applications, sample.outcomes.filter(outcome="submitted"))
    )
    submitted = pl.concat(submissions).group_by(_JOURNEY).agg(submitted_ms=pl.min("time"))
    abandoned = sample.outcomes.filter(outcome="abandoned").select(_JOURNEY).unique().with_columns(abandoned=True)
    has_left = pl.col("submitted_ms").is_null()
    ended = (
        journeys.join(last_scored, on=_JOURNEY)
        .join(last_seen, on=_JOURNEY, how="left", suffix="_seen")
        .join(submitted, on=_JOURNEY, how="left")
        .join(abandoned, on=_JOURNEY, how="left")
        .filter(~has_left | pl.col("abandoned") | (pl.col("last_ms") <= silent_since_ms))
        .select(
            *_JOURNEY,
            "first_ms",
            "submitted_ms",
            has_left=has_left,
            action=pl.when(pl.col("time_seen") >= pl.col("time"))
            .then("action_seen")
            .when(pl.col("step") < MAX_JOURNEY_STEPS)
            .then("action"),
        )
    )
    reached = (
        pl.concat([scored, seen], how="diagonal")
        .join(ended.drop("action"), on=_JOURNEY)
        .filter(pl.col("step").is_not_null() | has_left | (pl.col("time") < pl.col("submitted_ms")))
        .sort("step", "time", "action", nulls_last=True)
        .unique([*_JOURNEY, "action"], keep="first", maintain_order=True)
        .select("action", "first_ms", position=pl.int_range(pl.len()).over(_JOURNEY))
    )
    return ended, reached
