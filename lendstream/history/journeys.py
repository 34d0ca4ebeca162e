"""The actions that led up to each application, and whether it was ever submitted."""

from collections.abc import Iterable

import polars as pl

from lendstream.config.labels import JOURNEY_MEMORY_MS, LabelSettings
from lendstream.events import topics
from lendstream.history.reader import EventSource

_TIME, _SUBMITTED_AT = pl.col("time"), pl.col("submitted_at")


def journey_steps(history: EventSource, settings: LabelSettings, fields: Iterable[str] | None = None) -> pl.LazyFrame:
    """The activity columns of every journey's actions, sorted by `journey` and `step`.

    `journey` numbers the journeys from 0; one that resumes after it was forgotten gets a new number and starts at
    `step` 1. `dropped` is null while it is too early to tell. `ended_at` is when it was submitted or abandoned.
    `contacted_at` is the time of the first contact before
    submission, and `contacted` says on every step whether the journey has one. `held_out` marks those that would have
    been contacted but for the holdout. `fields` are the attributes to read, as in `History.scan`.
    """
    actions = _journey_actions(history, fields)
    ends = journey_ends(history, settings).collect()
    journey = pl.col("journey")
    starts = (journey != journey.shift()) | (_TIME.diff() > JOURNEY_MEMORY_MS)
    return (
        actions.drop("submitted_at", "submitted_as")
        .join(ends.lazy(), on=["applicant_id", "application_id"])
        .sort("journey", "time", "event_id")
        .with_columns(journey=starts.fill_null(True).cum_sum() - 1)
        .with_columns(step=_position_in_run(journey))
    )


def _position_in_run(key: pl.Expr) -> pl.Expr:
    index = pl.int_range(pl.len())
    return index - pl.when(key.ne_missing(key.shift())).then(index).forward_fill() + 1


def _journey_actions(history: EventSource, fields: Iterable[str] | None) -> pl.LazyFrame:
    outcomes = history.scan(topics.OUTCOMES, ())
    # A journey ends with the first version of its application, which may have an id of its own.
    ends = (history.scan(topics.APPLICATIONS, ()), outcomes.filter(outcome="submitted"))
    submitted = (
        pl.concat(end.select("application_id", submitted_at="time", submitted_as="event_id") for end in ends)
        .sort("submitted_at", "submitted_as")
        .unique("application_id", keep="first")
    )
    same_moment = (_TIME == _SUBMITTED_AT) & (pl.col("event_id") < pl.col("submitted_as"))
    return (
        history.scan(topics.ACTIVITY, fields)
        .drop_nulls("application_id")
        # The applicant has these steps too.
        .join(outcomes.filter(outcome="identified"), on=["applicant_id", "application_id"], how="anti")
        .join(submitted, on="application_id", how="left", build_side="force_right")
        .filter(_SUBMITTED_AT.is_null() | (_TIME < _SUBMITTED_AT) | same_moment)
    )


def journey_ends(history: EventSource, settings: LabelSettings) -> pl.LazyFrame:
    """How each application's journey ended, and whether it was contacted."""
    abandoned = history.scan(topics.OUTCOMES, ()).filter(pl.col("outcome") == "abandoned")
    trials = (
        history.outputs(topics.INTERVENTIONS)
        .filter(~pl.col("replayed").fill_null(False), pl.col("trigger").ne_missing("review"))
        .group_by("application_id")
        .agg(
            contacted_at=pl.when(pl.col("status") == "send").then(_TIME).min(),
            held_out_at=pl.when(pl.col("status") == "holdout").then(_TIME).min(),
        )
    )
    contacted_at, held_out_at = (
        pl.when(_SUBMITTED_AT.is_null() | (pl.col(name) < _SUBMITTED_AT)).then(name)
        for name in ("contacted_at", "held_out_at")
    )
    last_at = pl.col("last_at")
    silent = history.watched_until(last_at) - last_at >= settings.dropoff_horizon_ms
    return (
        _journey_actions(history, ())
        .group_by("applicant_id", "application_id")
        .agg(first_at=_TIME.min(), last_at=_TIME.max(), submitted_at=_SUBMITTED_AT.first())
        .join(abandoned.group_by("application_id").agg(abandoned_at=_TIME.min()), on="application_id", how="left")
        .join(trials, on="application_id", how="left")
        .sort("first_at", "application_id", "applicant_id")
        .with_row_index("journey")
        .select(
            "applicant_id",
            "application_id",
            "journey",
            dropped=pl.when(_SUBMITTED_AT.is_not_null())
            .then(False)
            .when(pl.col("abandoned_at").is_not_null() | silent)
            .then(True),
            ended_at=pl.coalesce("submitted_at", "abandoned_at"),
            contacted_at=contacted_at,
            contacted=contacted_at.is_not_null(),
            held_out=held_out_at.is_not_null() & contacted_at.is_null(),
        )
    )
