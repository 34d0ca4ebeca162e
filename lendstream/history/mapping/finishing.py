"""The steps that need all of an applicant's events at once. They run on a share of the applicants at a time."""

from collections import Counter

import polars as pl

from lendstream.events import topics
from lendstream.history.columns import EVENT_COLUMNS, attribute_column, attributes_among
from lendstream.history.mapping.ids import with_event_ids
from lendstream.history.mapping.sessions import cut_journeys, form_journeys

_TIME, _STATUS = pl.col("time"), pl.col("status")


def finish(share: dict[str, pl.DataFrame], end_ms: int | None, counts: Counter[str]) -> dict[str, pl.DataFrame]:
    """Each topic's events in the columns of a history."""
    share = dict(share)
    share[topics.APPLICATIONS] = _first_only(share[topics.APPLICATIONS], ["application_id"], counts)
    share[topics.OUTCOMES] = _first_only(share[topics.OUTCOMES], ["application_id", "outcome"], counts)
    _count_clashes(share, counts)
    # Ids come first, so that they do not change when a later export dates an outcome or completes a journey.
    share = {topic: with_event_ids(topic, events, counts) for topic, events in share.items()}
    applications = share[topics.APPLICATIONS]
    share[topics.OUTCOMES] = _date_outcomes(share[topics.OUTCOMES], applications, end_ms, counts)
    activity = form_journeys(share[topics.ACTIVITY], applications, counts)
    share[topics.ACTIVITY] = cut_journeys(activity, applications, share[topics.OUTCOMES], counts)
    return {topic: events.sort("time", "event_id").select(_columns(topic, events)) for topic, events in share.items()}


def _count_clashes(share: dict[str, pl.DataFrame], counts: Counter[str]) -> None:
    """Two tables that each number their rows from 1 would otherwise pass for repeats."""
    given = pl.concat(
        share[topic].select("applicant_id", "event_id", "time", topic=pl.lit(topic)).drop_nulls("event_id")
        for topic in topics.INPUT_TOPICS
    )
    if (ids := given.n_unique(["applicant_id", "event_id"])) < len(given):
        counts["clashes"] += given.n_unique() - ids


def _first_only(events: pl.DataFrame, keys: list[str], counts: Counter[str]) -> pl.DataFrame:
    if "once" not in events.columns:
        return events
    ordered = events.sort("time", *(column for column in events.columns if column != "time"))
    kept = ordered.filter(pl.col("once").is_null() | pl.struct(keys).is_first_distinct())
    counts["not_first"] += len(events) - len(kept)
    return kept


def _date_outcomes(
    outcomes: pl.DataFrame, applications: pl.DataFrame, end_ms: int | None, counts: Counter[str]
) -> pl.DataFrame:
    """An undated default is known only when the history ends. Any earlier, it would leak into later applications."""
    closing = pl.col("outcome").is_in(["overdue", "repaid"])
    counts["undated"] += len(outcomes.filter(_TIME.is_null()))
    submitted = applications.group_by("application_id").agg(submitted_at=_TIME.min())
    time_ms = pl.coalesce(_TIME, pl.when(~closing).then("submitted_at"), pl.lit(end_ms, pl.Int64))
    return outcomes.join(submitted, on="application_id", how="left").with_columns(time=time_ms).drop("submitted_at")


def _columns(topic: str, events: pl.DataFrame) -> list[pl.Expr]:
    if topic == topics.INTERVENTIONS:
        arm = _STATUS.replace_strict({"send": "contact", "holdout": "holdout"}, default=None, return_dtype=pl.String)
        return [
            pl.col("event_id").alias("id"),
            pl.col("applicant_id", "application_id", "time", "rule", "channel", "status", "trigger"),
            *(pl.lit("imported").alias(name) for name in ("bundle", "policy", "reason")),
            _TIME.alias("expires"),
            pl.lit(False).alias("replayed"),
            arm.alias("arm"),
        ]
    objects = {
        "attributes": {name: attribute_column(kind, name) for kind, name in attributes_among(events.columns)},
        "consent": {name.removeprefix("consent:"): name for name in events.columns if name.startswith("consent:")},
    }
    return [
        *map(pl.col, EVENT_COLUMNS[topic]),
        *(
            pl.struct(list(fields.values())).struct.rename_fields(list(fields)).alias(name)
            for name, fields in objects.items()
            if fields
        ),
    ]
