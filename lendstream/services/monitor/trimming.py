"""Keeps the store under its limit: one half for the latest people, the other for a sample of all that came before."""

from collections.abc import Mapping

import polars as pl

from lendstream.events import topics
from lendstream.history.columns import attribute_column
from lendstream.history.labels import LATENESS
from lendstream.history.outputs import output_schema
from lendstream.services.monitor.database import EVENT_TABLES, EVERYONE, MonitorStore

DEFAULT_MAX_ROWS = 2_000_000
# No real applicant comes near this share of the store, and a bot must not crowd the sample out.
_BOT_SHARE = 0.01
_LEAST_BOT_ROWS = 500
_IDS: dict[str, type] = {"person": int, "application_id": str}


class Sample:
    """The sampled people's rows, offered as a history so that training's own label rules apply to them."""

    def __init__(self, store: MonitorStore, rows: str = "true") -> None:
        """`rows` is an SQL condition on `person` and `time`, which narrows it."""
        self.share = store.facts.sample_limit / EVERYONE
        self.watched_until_ms = store.facts.watched_until_ms
        # For people who were watched until another time.
        self.watched_by_person: Mapping[int, int] = {}
        self.where = where = f"WHERE {store.sampled} AND {rows}"
        event = _IDS | {"time": int, "event_id": str}
        self.applications = store.table(event, f"applications {where}")
        self.outcomes = store.table(event | {"outcome": str, "period": int, LATENESS: float}, f"outcomes {where}")
        journeys = store.table(
            _IDS | {"first_ms": int, "scored_ms": int},
            f"(SELECT person, application_id, min(time) AS first_ms, max(time) AS scored_ms "
            f"FROM dropoff_scores {where} GROUP BY person, application_id)",
        )
        last_actions = store.table(_IDS | {"time": int}, f"journeys {where}")
        journeys = journeys.join(last_actions, on=list(_IDS), how="left").select(
            *journeys.columns, last_ms=pl.max_horizontal("scored_ms", "time")
        )
        # A visitor's journey goes on under the applicant, and counts only there.
        self.journeys = journeys.join(self.outcomes.filter(outcome="identified"), on=list(_IDS), how="anti")

    def scan(self, topic: str, fields: object = None) -> pl.LazyFrame:
        """A journey's first and last actions stand for its activity."""
        ends = [self.journeys.select(*_IDS, time=end, event_id=pl.lit("")) for end in ("first_ms", "last_ms")]
        # An unchanged copy counts as a revision here. That is harmless, since the scores have the true numbers.
        revision = pl.int_range(1, pl.len() + 1).over(*_IDS)
        applications = self.applications.sort("time", "event_id").with_columns(revision=revision)
        outcomes = self.outcomes.rename({LATENESS: attribute_column("number", LATENESS)})
        tables = {topics.APPLICATIONS: applications, topics.OUTCOMES: outcomes}
        return (
            (pl.concat(ends) if topic == topics.ACTIVITY else tables[topic]).lazy().rename({"person": "applicant_id"})
        )

    def outputs(self, topic: str) -> pl.LazyFrame:
        """None, since a score is judged by what happened, contacted or not."""
        return pl.LazyFrame(schema=output_schema(topic))

    def watched_until(self, time_ms: pl.Expr) -> pl.Expr:
        everyone = pl.lit(self.watched_until_ms, pl.Int64)
        if not self.watched_by_person:
            return everyone
        return pl.col("applicant_id").replace_strict(self.watched_by_person, default=everyone, return_dtype=pl.Int64)


def count_rows(store: MonitorStore) -> int:
    return sum(store.value(f"SELECT count(*) FROM {name}") for name in EVENT_TABLES)


def drop_expired(store: MonitorStore) -> int:
    """Returns how many rows went."""
    return _drop(store, f"SELECT person FROM people WHERE last_ms < {store.kept_from_ms}")


def trim(store: MonitorStore, rows: int, max_rows: int) -> int:
    """Drops whole people, so that no loan loses part of its outcomes. Returns how many rows are left."""
    most = max(_LEAST_BOT_ROWS, int(max_rows * _BOT_SHARE))
    bots = (f"SELECT person FROM {name} GROUP BY person HAVING count(*) > {most}" for name in EVENT_TABLES)
    rows -= _drop(store, " UNION ".join(bots))
    while rows > 0.85 * max_rows:
        others = f"people WHERE NOT {store.sampled}"
        other_count = store.value(f"SELECT count(*) FROM {others}")
        if 2 * other_count < store.value("SELECT count(*) FROM people"):
            # It never rises again: those who would join the sample have lost their earlier rows.
            store.facts.sample_limit = store.facts.sample_limit * 3 // 4
            continue
        cut_ms = store.value(f"SELECT last_ms FROM {others} ORDER BY last_ms LIMIT 1 OFFSET ?", other_count // 3)
        store.facts.whole_after_ms = max(store.facts.whole_after_ms, cut_ms)
        rows -= _drop(store, f"SELECT person FROM {others} AND last_ms <= {cut_ms}")
    return rows


def _drop(store: MonitorStore, people_query: str) -> int:
    people = store.database.execute(people_query).fetchall()
    store.database.executemany("DELETE FROM people WHERE person = ?", people)
    return sum(
        store.database.executemany(f"DELETE FROM {name} WHERE person = ?", people).rowcount for name in EVENT_TABLES
    )
