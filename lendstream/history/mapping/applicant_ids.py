"""Gives every event its applicant, and checks that the ids tell people and applications apart."""

from collections import Counter

import polars as pl

from lendstream.errors import UserError
from lendstream.events import topics
from lendstream.events.values import as_identifier
from lendstream.history.spool import hash_buckets, height, spool

_APPLICANT = pl.col("applicant_id")
# Fewer rows than this show nothing about an id.
_FEWEST_ROWS = 10
# A real applicant is never so many times busier than the next, and few applications have so many versions.
_MOST_TIMES_BUSIER, _MOST_VERSIONS = 5, 3


def assign_applicants(events: dict[str, pl.LazyFrame]) -> dict[str, pl.LazyFrame]:
    """Fills in a missing `applicant_id` with its application's. Failing that, the application stands for a person."""
    events = dict(events)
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
    """The `owner` of each key. It is null for one that is linked to several applicants."""
    only = pl.when(_APPLICANT.min() == _APPLICANT.max()).then(_APPLICANT.min())
    return links.group_by(key).agg(owner=only)


def _fill(table: pl.LazyFrame, links: pl.LazyFrame, key: str) -> pl.LazyFrame:
    unnamed = _APPLICANT.is_null() & pl.col(key).is_not_null()
    if not height(links.head(1)) or not height(table.filter(unnamed).head(1)):
        return table
    joined = (
        bucket["events"].join(_owners(bucket["links"], key), on=key, how="left")
        for bucket in hash_buckets({"events": table.filter(unnamed), "links": links}, key)
    )
    filled = [spool(rows.with_columns(applicant_id="owner").drop("owner")) for rows in joined]
    return pl.concat([table.filter(~unnamed), *filled])


def _stand_in(table: pl.LazyFrame) -> pl.LazyFrame:
    return table.with_columns(pl.coalesce(_APPLICANT, "application_id"))


class IdChecks:
    """Looks at all events, a bucket of applicants at a time, for ids that join what does not belong together."""

    def __init__(self) -> None:
        # By topic, the row counts of each bucket's two busiest applicants.
        self._busiest: dict[str, Counter[str]] = {topics.APPLICATIONS: Counter(), topics.ACTIVITY: Counter()}
        self._versions = self._applications = 0

    def add(self, bucket: dict[str, pl.DataFrame]) -> None:
        for topic, busiest in self._busiest.items():
            busiest.update(dict(bucket[topic].group_by("applicant_id").len().top_k(2, by="len").rows()))
        # With `event_id` or `once`, the mapping says that several rows for an application are meant.
        rows = bucket[topics.APPLICATIONS].drop("position", "order", strict=False)
        rows = rows.filter(pl.col(name).is_null() for name in ("event_id", "once") if name in rows.columns)
        self._versions += rows.n_unique()
        self._applications += rows.n_unique(["applicant_id", "application_id"])

    def refuse_wrong_ids(self) -> None:
        if self._versions >= _FEWEST_ROWS and self._versions > _MOST_VERSIONS * self._applications:
            raise UserError(
                f"{self._versions:,} different rows make only {self._applications:,} applications, so `application_id` "
                'seems to be no id. Choose another column, or "#row". If an application really has many rows, set '
                "`once = true` to keep the first, or map `event_id` to keep each as a revision."
            )
        for topic, busiest in self._busiest.items():
            if len(busiest) > 1:
                (top, count), (_, runner_up) = busiest.most_common(2)
                if as_identifier(top) is None and count >= max(_FEWEST_ROWS, _MOST_TIMES_BUSIER * runner_up):
                    raise UserError(
                        f"The applicant {top!r} has {count:,} rows of {topic}, and nobody else has over {runner_up:,}, "
                        f'so it seems to mean nobody. Write applicant_id = {{ column = "...", missing = "{top}" }}.'
                    )
