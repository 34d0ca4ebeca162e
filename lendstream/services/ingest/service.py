"""Runs ingest on the worker's host, in a consumer group and with a changelog of its own."""

import asyncio
import logging
import time
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from prometheus_client import Counter

from lendstream.config.kafka import KafkaSettings
from lendstream.engine.ports import FetchResult, Tally
from lendstream.errors import UserError
from lendstream.events.topics import APPLICANTS, DEAD_LETTERS, INPUT_TOPICS
from lendstream.history.mapping import schema
from lendstream.services.ingest.converter import converters_by_origin
from lendstream.services.ingest.processor import LAST_ERASURE, IngestProcessor, Plan
from lendstream.store import Store
from lendstream.streams.connecting import open_admin
from lendstream.streams.topics import (
    INBOX,
    INGEST_CHANGELOG,
    INGEST_EXCHANGE,
    INGEST_TOPICS,
    Topic,
    describe_named,
    ensure_ingest_topics,
    source_name,
)
from lendstream.streams.wire.errors import Interrupted
from lendstream.streams.worker.folder import open_folder
from lendstream.streams.worker.host import HostOptions, run_host
from lendstream.streams.worker.metrics import HostMetrics
from lendstream.streams.worker.topology import Topology

if TYPE_CHECKING:
    from lendstream.services.ingest.schema_registry import SchemaRegistry

log = logging.getLogger(__name__)

# How soon a new partition of a lender's topic is noticed.
CHECK_TOPICS_EVERY_S = 30


def run_ingest(
    settings: KafkaSettings,
    mapping: schema.Mapping,
    data_dir: Path,
    registry: "SchemaRegistry | None",
    options: HostOptions,
    metrics: HostMetrics,
) -> None:
    """Returns after SIGINT or SIGTERM."""
    converters = converters_by_origin(mapping)
    _warn_of_hindsight(mapping)
    layout = ensure_ingest_topics(settings)
    sources = _lenders_topics(settings, mapping)
    own = {name: layout.topics[name] for name in (INBOX, INGEST_EXCHANGE, APPLICANTS)}
    plan = Plan(mapping, converters, own | sources, registry)
    messages = metrics.counter("ingest_messages", "Messages read, by their origin.", topic=list(converters))
    irregular = metrics.counter("irregular_events", "Messages that became dead letters.", kind=["dead"])
    topology = Topology(
        group=settings.ingest_group,
        topics={name: settings.topic(name) for name in (*INGEST_TOPICS, *INPUT_TOPICS, DEAD_LETTERS)}
        | {source_name(table.topic): table.topic for table in mapping.tables.values() if table.topic},
        sources=[INBOX],
        changelog=INGEST_CHANGELOG,
        outputs=[*INPUT_TOPICS, DEAD_LETTERS, INGEST_EXCHANGE],
        new_processor=lambda stores: _HostedProcessor(plan, stores, settings, messages, irregular),
        erasure_keys=(LAST_ERASURE,),
        partitions_to_read=plan.places,
    )
    with open_folder(data_dir, settings.prefix, layout, INGEST_CHANGELOG) as folder:
        run_host(settings, topology, layout, folder, metrics, options)


class _HostedProcessor(IngestProcessor):
    """Counts messages, and starts afresh when one of the lender's topics grows or is created again."""

    def __init__(
        self, plan: Plan, stores: Mapping[int, Store], settings: KafkaSettings, messages: Counter, irregular: Counter
    ) -> None:
        super().__init__(plan, stores)
        self._settings, self._messages, self._irregular = settings, messages, irregular
        self._check: asyncio.Task[dict[str, Topic]] | None = None
        self._checked_at = time.monotonic()

    async def prepare(self, batches: Sequence[FetchResult]) -> None:
        if time.monotonic() > self._checked_at + CHECK_TOPICS_EVERY_S:
            self._checked_at = time.monotonic()
            self._check = asyncio.create_task(asyncio.to_thread(_lenders_topics, self._settings, self._plan.mapping))
        if (check := self._check) and check.done():
            self._check, known = None, self._plan.topics
            # The fetcher reports an outage itself.
            if not check.exception() and any(known[name] != topic for name, topic in check.result().items()):
                known.update(check.result())
                raise Interrupted("a source topic has changed")
        await super().prepare(batches)

    def note_commit(self, tallies: Sequence[Tally]) -> None:
        for tally in tallies:
            self._irregular.labels("dead").inc(tally.irregular["dead"])
            for origin, count in tally.events.items():
                self._messages.labels(origin).inc(count)


def _lenders_topics(settings: KafkaSettings, mapping: schema.Mapping) -> dict[str, Topic]:
    names = {table.topic: name for name, table in mapping.tables.items() if table.topic}
    if own := [topic for topic in names if topic in map(settings.topic, (*INPUT_TOPICS, *INGEST_TOPICS, DEAD_LETTERS))]:
        raise UserError(f"tables.{names[own[0]]}.topic is {own[0]}, which ingest writes to. Name a topic of your own.")
    with open_admin(settings) as admin:
        found = describe_named(admin, settings, list(names)) if names else {}
    if missing := [topic for topic in names if topic not in found]:
        raise UserError(
            f"Kafka at {settings.broker} has no topic {missing[0]}, which tables.{names[missing[0]]} reads."
        )
    return {source_name(name): replace(topic, replicas=0) for name, topic in found.items()}


def _warn_of_hindsight(mapping: schema.Mapping) -> None:
    sections: list[schema.Visitors | schema.Outcomes] = [*mapping.visitors, *mapping.outcomes]
    for rows in sections:
        if rows.time is None and mapping.tables[rows.table].origin:
            log.warning(
                "A section on tables.%s has no `time`. Live, its rows are dated when they changed or arrived, which "
                "an import can know only of change records.",
                rows.table,
            )
