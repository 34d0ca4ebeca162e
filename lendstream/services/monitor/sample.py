"""The sampled people's rows, offered as a history so that training's own label rules apply to them."""

import polars as pl

from lendstream.events import topics
from lendstream.history.outputs import output_schema
from lendstream.services.monitor.store import EVERYONE, MonitorStore

_IDS: dict[str, type] = {"person": int, "application_id": str}


class Sample:
    def __init__(self, store: MonitorStore) -> None:
        self.share = store.facts.sample_limit / EVERYONE
        self.watched_until_ms = store.facts.watched_until_ms
        where, event = f"WHERE {store.sampled}", _IDS | {"time": int, "event_id": str}
        self.applications = store.table(event, f"applications {where}")
        self.outcomes = store.table(event | {"outcome": str, "period": int}, f"outcomes {where}")
        self.journeys = store.table(
            _IDS | {"first_ms": int, "last_ms": int},
            f"(SELECT person, application_id, min(time) AS first_ms, max(time) AS last_ms FROM dropoff_scores {where} "
            "GROUP BY person, application_id)",
        )

    def scan(self, topic: str, fields: object = None) -> pl.LazyFrame:
        """A journey's first and last scored actions stand for its activity."""
        ends = [self.journeys.select(*_IDS, time=end, event_id=pl.lit("")) for end in ("first_ms", "last_ms")]
        # An unchanged copy counts as a revision here. That is harmless, since the scores have the true numbers.
        revision = pl.int_range(1, pl.len() + 1).over(*_IDS)
        applications = self.applications.sort("time", "event_id").with_columns(revision=revision)
        tables = {topics.APPLICATIONS: applications, topics.OUTCOMES: self.outcomes}
        return (
            (pl.concat(ends) if topic == topics.ACTIVITY else tables[topic]).lazy().rename({"person": "applicant_id"})
        )

    def outputs(self, topic: str) -> pl.LazyFrame:
        """None, since a score is judged by what happened, contacted or not."""
        return pl.LazyFrame(schema=output_schema(topic))

    def watched_until(self, time_ms: pl.Expr) -> pl.Expr:
        return pl.lit(self.watched_until_ms, pl.Int64)
