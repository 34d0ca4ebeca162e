"""The steps that need all of an applicant's events at once. They run on a bucket of the applicants at a time."""

from collections import Counter
from hashlib import blake2b

import polars as pl

from lendstream.events import topics
from lendstream.history.columns import EVENT_COLUMNS, attribute_column, attributes_among
from lendstream.history.row_json import object_json

# The columns that steer the import, and are no part of what an event says.
_HINTS = ("event_id", "order", "once", "cut_ms", "session", "until_ms", "position")
_TIME, _STATUS = pl.col("time"), pl.col("status")


def finish(
    bucket: dict[str, pl.DataFrame], end_ms: int, latest_ms: int, counts: Counter[str]
) -> dict[str, pl.DataFrame]:
    """Each topic's events in the columns of a history. `latest_ms` limits how late an event dated by day is put."""
    bucket = dict(bucket)
    bucket[topics.APPLICATIONS] = _first_only(bucket[topics.APPLICATIONS], ["application_id"], counts)
    bucket[topics.OUTCOMES] = _first_only(bucket[topics.OUTCOMES], ["application_id", "outcome"], counts)
    # Ids come first, so that they do not change when a later export dates an outcome or completes a journey.
    bucket = {topic: _with_event_ids(topic, events, counts) for topic, events in bucket.items()}
    applications = bucket[topics.APPLICATIONS]
    for topic in (topics.ACTIVITY, topics.OUTCOMES, topics.APPLICANTS):
        if "until_ms" in bucket[topic].columns:
            counts["dated_by_day"] += bucket[topic]["until_ms"].count()
            bucket[topic] = _at_period_end(bucket[topic], latest_ms)
    decided = _at_period_end(applications, latest_ms) if "until_ms" in applications.columns else applications
    bucket[topics.OUTCOMES] = _date_outcomes(bucket[topics.OUTCOMES], decided, end_ms, counts)
    bucket[topics.ACTIVITY] = _cut_journeys(bucket[topics.ACTIVITY], applications, bucket[topics.OUTCOMES], counts)
    return {topic: events.sort(_order(events)).select(_columns(topic, events)) for topic, events in bucket.items()}


def _order(events: pl.DataFrame) -> list[str]:
    """Versions of an application that have one time keep the order of their rows, unless `order` gives another."""
    return [name for name in ("time", "order", "position", "event_id") if name in events.columns]


def _at_period_end(events: pl.DataFrame, latest_ms: int) -> pl.DataFrame:
    return events.with_columns(time=pl.max_horizontal(_TIME, pl.col("until_ms").clip(upper_bound=latest_ms)))


def _first_only(events: pl.DataFrame, keys: list[str], counts: Counter[str]) -> pl.DataFrame:
    if "once" not in events.columns:
        return events
    ordered = events.sort("time", *(column for column in events.columns if column != "time"))
    kept = ordered.filter(pl.col("once").is_null() | pl.struct(keys).is_first_distinct())
    counts["not_first"] += len(events) - len(kept)
    return kept


def _date_outcomes(
    outcomes: pl.DataFrame, applications: pl.DataFrame, end_ms: int, counts: Counter[str]
) -> pl.DataFrame:
    """Dates an outcome that has no time at its application, or at the history's end if it closes the loan.

    Any earlier, a default would leak into the person's later applications.
    """
    closing = pl.col("outcome").is_in(["overdue", "repaid"])
    counts["undated"] += len(outcomes.filter(_TIME.is_null()))
    submitted = applications.group_by("application_id").agg(submitted_at=_TIME.min())
    time_ms = pl.coalesce(_TIME, pl.when(~closing).then("submitted_at"), pl.lit(end_ms, pl.Int64))
    return outcomes.join(submitted, on="application_id", how="left").with_columns(time=time_ms).drop("submitted_at")


def _cut_journeys(
    activity: pl.DataFrame, applications: pl.DataFrame, outcomes: pl.DataFrame, counts: Counter[str]
) -> pl.DataFrame:
    """Leaves out the actions from `cut` before a journey's end on, since they give that end away."""
    if "cut_ms" not in activity.columns:
        return activity
    endings = (applications, outcomes.filter(pl.col("outcome").is_in(["abandoned", "submitted"])))
    ends = pl.concat(table.select("application_id", "time") for table in endings).group_by("application_id")
    joined = activity.join(ends.agg(end_ms=_TIME.min()), on="application_id", how="left")
    kept = joined.filter((pl.col("end_ms") - pl.col("cut_ms") > _TIME).fill_null(True)).drop("end_ms")
    counts["cut"] += len(activity) - len(kept)
    return kept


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


def _with_event_ids(topic: str, events: pl.DataFrame, counts: Counter[str]) -> pl.DataFrame:
    """Fills in the missing ids. They depend on what an event says, and not on its file, row or spelling.

    Identical rows stay separate events, as two equal purchases in a day are.
    """
    if not events["event_id"].has_nulls():
        return events
    derived = events.filter(pl.col("event_id").is_null())
    content = derived.select(content=pl.struct(sorted(set(derived.columns) - set(_HINTS))))
    texts = content.select((topic + object_json("content", content.schema["content"])).cast(pl.Binary)).to_series()
    digests = [blake2b(text, digest_size=10).hexdigest() for text in texts.to_list()]
    event_id = pl.col("event_id")
    derived = derived.with_columns(event_id=pl.Series(digests, dtype=pl.String))
    if "order" in derived.columns:
        # Events of equal time are ordered by id.
        position = pl.col("order").cast(pl.String).str.zfill(15)
        derived = derived.with_columns(event_id=pl.concat_str(position, event_id, separator="-", ignore_nulls=True))
    if twins := len(derived) - derived["event_id"].n_unique():
        counts["identical"] += twins
        copy = pl.int_range(1, pl.len() + 1).over("event_id")
        derived = derived.with_columns(
            pl.when(copy == 1).then(event_id).otherwise(event_id + "-" + copy.cast(pl.String))
        )
    return pl.concat([events.filter(event_id.is_not_null()), derived])
