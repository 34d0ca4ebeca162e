"""Records the topics in rounds. Each round goes up to the topics' ends as they were when it began."""

import fcntl
import logging
import threading
from collections import Counter, defaultdict
from contextlib import ExitStack
from dataclasses import dataclass, field
from pathlib import Path
from typing import Self

import polars as pl
from aiokafka import TopicPartition

from lendstream._util.dirlock import lock_folder
from lendstream.config.fields import missing_codes
from lendstream.config.kafka import KafkaSettings
from lendstream.engine.deployment import read_deployment
from lendstream.errors import UserError
from lendstream.events.topics import APPLICANTS, BUNDLES, CONTROL, DEAD_LETTERS, INPUT_TOPICS, OUTPUT_TOPICS
from lendstream.events.values import merge_codes
from lendstream.history.folder import READERS_LOCK, parquet_groups, topic_files
from lendstream.history.spool import scan_parquet
from lendstream.services.recorder.archive import archived_deployments, deployment_file
from lendstream.services.recorder.journal import OWN_FOLDER, Journal
from lendstream.services.recorder.retention import HELD, Retention, erasures_in, holds_in
from lendstream.services.recorder.tables import as_table, with_lasting_refusals
from lendstream.streams.bundles import KafkaBundleRegistry
from lendstream.streams.follower import Loss, Message, TopicReplacedError, partition_of_batch
from lendstream.streams.reading import Reader
from lendstream.streams.topics import check_topics
from lendstream.times import format_time, now_ms

TABLE_TOPICS = (*INPUT_TOPICS, *OUTPUT_TOPICS)
PART_BYTES = 64 << 20

log = logging.getLogger(__name__)


@dataclass
class _Part:
    """What has been read since the last write."""

    tables: defaultdict[str, list[pl.DataFrame]] = field(default_factory=lambda: defaultdict(list))
    deployments: dict[Path, bytes] = field(default_factory=dict)
    bundles: set[str] = field(default_factory=set)
    read_to: dict[TopicPartition, int] = field(default_factory=dict)
    size_bytes: float = 0


class Recorder:
    """Owns a history's folder while it is open. One thread at a time may use it."""

    def __init__(self, settings: KafkaSettings, folder: Path, hold_ms: int | None = None) -> None:
        self._settings, self._folder = settings, folder
        self.recorded: Counter[str] = Counter()
        # The wall time before which all that Kafka held is on disk, and when any of it was last written.
        self.recorded_until_ms, self.progressed_at_ms = 0, now_ms()
        self.stopping = threading.Event()
        check_topics(settings)
        with ExitStack() as stack:
            stack.enter_context(lock_folder(folder, OWN_FOLDER / "journal.lock", "recorder", "--out", mode=0o777))
            (folder / READERS_LOCK).touch()
            self.journal = Journal(folder)
            entry = self.journal.entry
            try:
                reader = Reader(settings, (*TABLE_TOPICS, CONTROL), topic_ids=entry.topic_ids, on_loss=_refuse_loss)
            except TopicReplacedError:
                raise UserError(
                    f"{folder} was recorded from other topics than today's {settings.topic('*')}. Record into a new "
                    "folder; commands read several histories as one."
                ) from None
            self._reader = stack.enter_context(reader)
            entry.topic_ids, entry.hold_ms = reader.topic_ids, entry.hold_ms if hold_ms is None else hold_ms
            self.journal.commit({})
            self._erasures = erasures_in(self._parts(APPLICANTS))
            self._open = stack.pop_all()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._open.close()

    def record_round(self) -> None:
        began_ms, part = now_ms(), _Part()
        spans = self._unrecorded()
        for batch in self._reader.read(spans):
            self._add(part, batch)
            if part.size_bytes > PART_BYTES or self.stopping.is_set():
                self._write(part)
                part = _Part()
            if self.stopping.is_set():
                return
        if any(spans.values()):
            part.read_to = {partition: span.stop for partition, span in spans.items()}
            self._write(part, whole_at_ms=began_ms)
        self._keep_bundles()
        self._tidy()
        self.recorded_until_ms, self.progressed_at_ms = began_ms, now_ms()

    def _parts(self, topic: str) -> list[pl.LazyFrame]:
        return [scan_parquet(path) for path in topic_files(self._folder, topic)]

    def _unrecorded(self) -> dict[TopicPartition, range]:
        positions = self.journal.entry.positions
        stored = {
            TopicPartition(self._settings.topic(topic), number): offset
            for topic, offsets in positions.items()
            for number, offset in offsets.items()
        }
        spans = self._reader.unread(stored)
        for partition in spans.keys() - stored.keys():
            topic, start = self._settings.unprefixed(partition.topic), spans[partition].start
            positions.setdefault(topic, {})[partition.partition] = start
            if start:
                log.warning("Retention has already deleted the first %d offsets of %s partition %d.", start, *partition)
        return spans

    def _add(self, part: _Part, batch: list[Message]) -> None:
        """Records become columns at once, since the garbage collector would keep tracing them."""
        topic = self._settings.unprefixed(batch[0].topic)
        if topic == CONTROL:
            for deployment in filter(None, (read_deployment(record.value) for record in batch)):
                part.deployments.update([deployment_file(deployment)])
                part.bundles.update(filter(deployment.offsets_of, deployment.bundles_named))
        else:
            part.tables[topic].append(table := as_table(topic, batch))
            part.size_bytes += table.estimated_size()
        part.read_to[partition_of_batch(batch)] = batch[-1].offset + 1

    def _keep_bundles(self) -> None:
        """Fetches the bundles that recorded deployments name, and puts the champion's missing codes in the manifest."""
        entry = self.journal.entry
        if not entry.pending_bundles:
            return
        registry, latest = (
            KafkaBundleRegistry(self._settings, self._folder / BUNDLES),
            archived_deployments(self._folder)[-1],
        )
        for version in sorted(entry.pending_bundles):
            try:
                bundle = registry.get(version)
            except UserError as error:
                log.warning("Could not archive a bundle, and will try again: %s", error)
                continue
            entry.pending_bundles.remove(version)
            if version == latest.champion.version:
                entry.missing = merge_codes(bundle.missing, missing_codes(latest.config.fields))
        self.journal.commit({})

    def _write(self, part: _Part, whole_at_ms: int | None = None) -> None:
        entry = self.journal.entry
        for partition, offset in part.read_to.items():
            entry.positions[self._settings.unprefixed(partition.topic)][partition.partition] = offset
        entry.pending_bundles |= part.bundles
        tables = {topic: pl.concat(pieces) for topic, pieces in part.tables.items()}
        if APPLICANTS in tables:
            tables[APPLICANTS] = with_lasting_refusals(tables[APPLICANTS], self._parts(APPLICANTS))
            self._erasures = erasures_in([tables[APPLICANTS].lazy()], self._erasures)
            entry.pending_erasures.update(tables[APPLICANTS].filter("erase")["applicant_id"])
        for topic in tables.keys() & HELD:
            # Whether a late row is on hold depends on its application's other rows.
            late = (
                tables[topic].join(self._erasures, on="applicant_id").filter(pl.col("time") <= pl.col("erased_until"))
            )
            entry.pending_erasures.update(late["applicant_id"])
        times = [table["time"].max() for topic, table in tables.items() if topic in INPUT_TOPICS]
        entry.latest_event_ms = max(
            (time for time in (*times, entry.latest_event_ms) if isinstance(time, int)), default=None
        )
        # Until a round ends, one topic may be far behind another, and an unread outcome would count as none.
        if whole_at_ms is not None and entry.latest_event_ms is not None:
            entry.complete_until_ms = min(entry.latest_event_ms, whole_at_ms)
        elif entry.complete_until_ms is None:
            entry.complete_until_ms = 0
        entry.parts_written += 1
        name = f"{format_time(now_ms())[:10]}/{entry.parts_written:010}.parquet"
        files: dict[Path, pl.LazyFrame | bytes] = {self._folder / path: text for path, text in part.deployments.items()}
        for topic, table in tables.items():
            if len(table):
                files[self._folder / topic / name] = Retention(self._erasures).remains(topic, table.lazy())
        self.journal.commit(files)
        self.recorded.update({topic: len(table) for topic, table in tables.items()})
        self.progressed_at_ms = now_ms()

    def _tidy(self) -> None:
        """Erases rows and, once a day, ends holds and merges small parts. Not while a command reads the history."""
        entry, today = self.journal.entry, format_time(now_ms())[:10]
        if not entry.pending_erasures and entry.tidied_on == today:
            return
        with (self._folder / READERS_LOCK).open() as lock:
            try:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                return
            if entry.tidied_on != today:
                for topic in TABLE_TOPICS:
                    self._merge_days(topic, today)
            holds = holds_in(self._folder, self._erasures["applicant_id"], entry.hold_ms)
            retention = Retention(self._erasures, holds.filter(pl.col("held_until") > now_ms()))
            swept = TABLE_TOPICS if entry.pending_erasures else (*HELD, DEAD_LETTERS)
            parts = dict(part for topic in swept for part in retention.rewrites(self._folder, topic))
            entry.pending_erasures, entry.tidied_on = set(), today
            self.journal.commit(parts)

    def _merge_days(self, topic: str, today: str) -> None:
        for day in (self._folder / topic).glob("*-*-*"):
            if day.name < today and len(parts := sorted(day.glob("*.parquet"))) > 1:
                # On the day of an upgrade, the parts may differ in their columns.
                groups = [scan_parquet(*group) for group in parquet_groups(parts, in_order=True)]
                merged = pl.concat(groups, how="diagonal") if groups else None
                self.journal.commit({**dict.fromkeys(parts), parts[0]: merged})


def _refuse_loss(loss: Loss) -> None:
    raise UserError(
        f"{loss}. Going on would hide the gap, and a lost default would read as a good loan. Record into a new --out."
    )
