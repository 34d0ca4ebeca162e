"""Forms journeys from actions that name no application, and cuts journeys at their end."""

from collections import Counter

import polars as pl

_TIME, _APPLICATION, _SESSION = pl.col("time"), pl.col("application_id"), pl.col("session")


def form_journeys(activity: pl.DataFrame, applications: pl.DataFrame, counts: Counter[str]) -> pl.DataFrame:
    """Gives actions an `application_id`, by visit: a session, or else a run with no silence over the gap.

    A visit's actions belong to the application that follows them within the gap, or that names the session.
    A visit that leads to none becomes a journey of its own. What follows a submission in its visit is in no journey.
    """
    if "gap_ms" not in activity.columns:
        return activity
    loose = pl.col("gap_ms").is_not_null() & _APPLICATION.is_null()
    actions = _with_session(activity.filter(loose)).sort("applicant_id", "session", "time")
    another = pl.struct("applicant_id", "session").rle_id().diff() > 0
    silence = _SESSION.is_null() & (_TIME.diff() > pl.col("gap_ms"))
    actions = actions.with_columns(visit=(another | silence).fill_null(True).cum_sum()).sort("time")
    submitted = _with_session(applications).sort("time", "application_id")
    following = submitted.select("applicant_id", next_id=_APPLICATION, next_at=_TIME, next_session=_SESSION)
    named = submitted.drop_nulls("session").select("applicant_id", "session", named_id=_APPLICATION, named_at=_TIME)
    actions = actions.join_asof(
        following, left_on="time", right_on="next_at", by="applicant_id", strategy="forward", check_sortedness=False
    ).join_asof(
        named,
        left_on="time",
        right_on="named_at",
        by=["applicant_id", "session"],
        strategy="forward",
        check_sortedness=False,
    )
    in_time = pl.col("next_at") - _TIME.max().over("visit", "next_id") <= pl.col("gap_ms")
    unnamed = _SESSION.is_null() | pl.col("next_session").is_null()
    actions = actions.with_columns(match=pl.coalesce("named_id", pl.when(in_time & unnamed).then("next_id")))
    led_nowhere = pl.col("match").is_null().all().over("visit")
    own_id = pl.concat_str(
        pl.lit("visit"), "applicant_id", _SESSION.fill_null(_TIME.min().over("visit").cast(pl.String)), separator=":"
    )
    counts["visits"] += actions["visit"].n_unique()
    counts["matched_visits"] += actions.drop_nulls("match")["visit"].n_unique()
    counts["matched_applications"] += actions["match"].drop_nulls().n_unique()
    actions = actions.with_columns(application_id=pl.when(led_nowhere).then(own_id).otherwise("match"))
    return pl.concat([activity.filter(~loose), actions.select(activity.columns)])


def cut_journeys(
    activity: pl.DataFrame, applications: pl.DataFrame, outcomes: pl.DataFrame, counts: Counter[str]
) -> pl.DataFrame:
    """Leaves out the actions from `cut` before a journey's end on, since they give that end away."""
    if "cut_ms" not in activity.columns:
        return activity
    endings = (applications, outcomes.filter(pl.col("outcome") == "abandoned"))
    ends = pl.concat(table.select("application_id", "time") for table in endings).group_by("application_id")
    joined = activity.join(ends.agg(end_ms=_TIME.min()), on="application_id", how="left")
    kept = joined.filter((pl.col("time") < pl.col("end_ms") - pl.col("cut_ms")).fill_null(True)).drop("end_ms")
    counts["cut"] += len(activity) - len(kept)
    return kept


def _with_session(table: pl.DataFrame) -> pl.DataFrame:
    return table if "session" in table.columns else table.with_columns(session=pl.lit(None, pl.String))
