"""Gives every event its applicant."""

from collections import Counter

import polars as pl

from lendstream.events import topics
from lendstream.history.mapping.shares import shares
from lendstream.history.spool import height, spool

_APPLICANT = pl.col("applicant_id")


def assign_applicants(
    events: dict[str, pl.LazyFrame], stated_links: list[pl.LazyFrame], counts: Counter[str]
) -> dict[str, pl.LazyFrame]:
    """The row's own applicant, or else its visitor's, or else its application's. Failing all, its id stands in."""
    events = dict(events)
    if visited := {topic: table for topic, table in events.items() if "visitor_id" in table.collect_schema()}:
        links = _links([*stated_links, *visited.values()], "visitor_id")
        _count_visitors(list(visited.values()), links, counts)
        events |= {topic: _fill(table, links, "visitor_id") for topic, table in visited.items()}
    applications = events.pop(topics.APPLICATIONS)
    # A journey's rows from before the person logged in, and an application that names nobody, join the named rows.
    named = _links([events[topics.ACTIVITY]], "application_id")
    applications = _stand_in(_fill(applications, named, "application_id"))
    submitted = _links([applications], "application_id")
    return {topics.APPLICATIONS: applications} | {
        topic: _stand_in(_fill(_fill(table, submitted, "application_id"), named, "application_id"))
        if topic != topics.APPLICANTS
        else table
        for topic, table in events.items()
    }


def _links(tables: list[pl.LazyFrame], key: str) -> pl.LazyFrame:
    return pl.concat(table.select(key, "applicant_id") for table in tables).drop_nulls()


def _owners(links: pl.DataFrame, key: str) -> pl.DataFrame:
    """What is linked to several applicants, as a shared device is, has a null owner."""
    only = pl.when(_APPLICANT.min() == _APPLICANT.max()).then(_APPLICANT.min())
    return links.group_by(key).agg(owner=only)


def _fill(table: pl.LazyFrame, links: pl.LazyFrame, key: str) -> pl.LazyFrame:
    unnamed = _APPLICANT.is_null() & pl.col(key).is_not_null()
    if not height(links.head(1)) or not height(table.filter(unnamed).head(1)):
        return table
    joined = (
        share["events"].join(_owners(share["links"], key), on=key, how="left")
        for share in shares({"events": table.filter(unnamed), "links": links}, key)
    )
    filled = [spool(rows.with_columns(applicant_id="owner").drop("owner")) for rows in joined]
    return pl.concat([table.filter(~unnamed), *filled])


def _count_visitors(tables: list[pl.LazyFrame], links: pl.LazyFrame, counts: Counter[str]) -> None:
    visitors = pl.concat(table.select("visitor_id") for table in tables).drop_nulls()
    for share in shares({"visitors": visitors, "links": links}, "visitor_id"):
        seen = share["visitors"].unique()
        owners = seen.join(_owners(share["links"], "visitor_id"), on="visitor_id")["owner"]
        counts.update(visitors=len(seen), matched_visitors=owners.count(), shared_visitors=owners.null_count())


def _stand_in(table: pl.LazyFrame) -> pl.LazyFrame:
    visitor = ["visitor:" + pl.col("visitor_id")] if "visitor_id" in table.collect_schema() else []
    return table.with_columns(pl.coalesce(_APPLICANT, *visitor, "application_id"))
