"""Gives every event its applicant."""

from collections import Counter

import polars as pl

from lendstream.events import topics
from lendstream.history.spool import spool

_APPLICANT, _VISITOR = pl.col("applicant_id"), pl.col("visitor_id")


def assign_applicants(
    events: dict[str, pl.LazyFrame], links: list[pl.LazyFrame], counts: Counter[str]
) -> dict[str, pl.LazyFrame]:
    """The row's own applicant, or else its visitor's, or else its application's. Failing all, its id stands in."""
    with_visitors = [topic for topic, table in events.items() if "visitor_id" in table.collect_schema()]
    events = dict(events)
    if with_visitors:
        owners = _owners([*links, *(events[topic] for topic in with_visitors)], counts)
        for topic in with_visitors:
            events[topic] = _fill(events[topic], owners, "visitor_id")
    unnamed_applications = _has_gaps(events[topics.APPLICATIONS])
    events[topics.APPLICATIONS] = _stand_in(events[topics.APPLICATIONS])
    for topic, table in events.items():
        if topic != topics.APPLICATIONS and _has_gaps(table):
            applications = events[topics.APPLICATIONS]
            if unnamed_applications:
                applications = applications.filter(pl.col("application_id") != _APPLICANT)
            owners = applications.group_by("application_id").agg(owner=_APPLICANT.min())
            events[topic] = spool(_stand_in(_fill(table, owners, "application_id")))
    return events


def _owners(tables: list[pl.LazyFrame], counts: Counter[str]) -> pl.LazyFrame:
    """A visitor who is linked to several applicants, as on a shared device, belongs to none."""
    pairs = pl.concat(table.select("visitor_id", "applicant_id") for table in tables).drop_nulls("visitor_id")
    visitors = spool(
        pairs.group_by("visitor_id").agg(owner=_APPLICANT.min(), shared=_APPLICANT.min() != _APPLICANT.max())
    )
    seen = visitors.join(
        pl.concat(table.select("visitor_id") for table in tables if "time" in table.collect_schema()).unique(),
        on="visitor_id",
    )
    shared = pl.col("shared")
    found = seen.select(visitors=pl.len(), matched_visitors=(~shared).sum(), shared_visitors=shared.sum()).collect()
    counts.update(found.row(0, named=True))
    return visitors.filter(~shared).select("visitor_id", "owner")


def _has_gaps(table: pl.LazyFrame) -> bool:
    return bool(table.select(_APPLICANT.is_null().any()).collect().item())


def _fill(table: pl.LazyFrame, owners: pl.LazyFrame, key: str) -> pl.LazyFrame:
    joined = table.join(owners, on=key, how="left", build_side="force_right")
    return joined.with_columns(_APPLICANT.fill_null(pl.col("owner"))).drop("owner")


def _stand_in(table: pl.LazyFrame) -> pl.LazyFrame:
    visitor = ["visitor:" + _VISITOR] if "visitor_id" in table.collect_schema() else []
    return table.with_columns(pl.coalesce(_APPLICANT, *visitor, "application_id"))
