"""Records the topics in rounds. Each round goes up to the topics' ends as they were when it began."""

import fcntl
import threading
from collections import Counter, defaultdict
from contextlib import ExitStack
from dataclasses import dataclass, field
from pathlib import Path
from typing import Self

import polars as pl
from kafka import TopicPartition

from lendstream._util.dirlock import lock_folder
from lendstream._util.progress import notice
from lendstream.config.kafka import KafkaSettings
from lendstream.errors import UserError
from lendstream.events.topics import APPLICANTS, BUNDLES, INPUT_TOPICS, OUTPUT_TOPICS
from lendstream.history.folder import READERS_LOCK, topic_files
from lendstream.history.spool import scan_parquet
from lendstream.services.recorder.journal import OWN_FOLDER, Journal
from lendstream.services.recorder.retention import HELD, erasures_in, rewrites, without_erased
from lendstream.services.recorder.tables import as_table
from lendstream.streams.bundles import unpack_bundle
from lendstream.streams.follower import Message
from lendstream.streams.reading import Reader
from lendstream.streams.topics import check_topics
from lendstream.times import format_time, now_ms

TABLE_TOPICS = (*INPUT_TOPICS, *OUTPUT_TOPICS)
PART_BYTES = 64 << 20


@dataclass
class _Part:
    """What has been read since the last write."""

    tables: defaultdict[str, list[pl.DataFrame]] = field(default_factory=lambda: defaultdict(list))
    read_to: dict[TopicPartition, int] = field(default_factory=dict)
    size_bytes: float = 0


class Recorder:
    def __init__(self, settings: KafkaSettings, folder: Path, hold_ms: int | None = None) -> None:
        self._settings, self._folder = settings, folder
        self.recorded: Counter[str] = Counter()
        # The wall time before which all that Kafka held is on disk, and when any of it was last written.
        self.recorded_until_ms, self.progressed_at_ms = 0, now_ms()
        self.stopping = threading.Event()
        layout = check_topics(settings)
        with ExitStack() as stack:
            stack.enter_context(lock_folder(folder, OWN_FOLDER / "journal.lock", "recorder", "--out", mode=0o777))
            (folder / READERS_LOCK).touch()
            self.journal = Journal(folder)
            entry, topic_ids = self.journal.entry, {name: layout.topics[name].id for name in (*TABLE_TOPICS, BUNDLES)}
            if any(topic_ids[name] != known for name, known in entry.topic_ids.items()):
                raise UserError(
                    f"{folder} was recorded from other topics than today's {settings.topic('*')}. Record into a new "
                    "folder; commands read several histories as one."
                )
            entry.topic_ids, entry.hold_ms = topic_ids, entry.hold_ms if hold_ms is None else hold_ms
            self.journal.commit({})
            self._erasures = erasures_in(map(scan_parquet, topic_files(folder, APPLICANTS)))
            self._reader = stack.enter_context(Reader(settings, topic_ids))
            self._open = stack.pop_all()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._open.close()

    def record_round(self) -> None:
        began_ms, part = now_ms(), _Part()
        spans = {lane: self._unrecorded(lane, extent) for lane, extent in self._reader.extents().items()}
        for batch in self._reader.read(spans):
            self._add(part, batch)
            if part.size_bytes > PART_BYTES or self.stopping.is_set():
                self._write(part)
                part = _Part()
            if self.stopping.is_set():
                return
        if any(spans.values()):
            part.read_to = {(self._short(lane.topic), lane.partition): span.stop for lane, span in spans.items()}
            self._write(part, whole_at_ms=began_ms)
        self._tidy()
        self.recorded_until_ms, self.progressed_at_ms = began_ms, now_ms()

    def _short(self, topic: str) -> str:
        return topic.removeprefix(self._settings.topic(""))

    def _unrecorded(self, lane: TopicPartition, extent: range) -> range:
        positions = self.journal.entry.positions.setdefault(self._short(lane.topic), {})
        place = f"{lane.topic} partition {lane.partition}"
        if lane.partition not in positions and extent.start:
            notice(f"Retention has already deleted the first {extent.start:,} offsets of {place}.")
        if (position := positions.setdefault(lane.partition, extent.start)) < extent.start:
            raise UserError(
                f"retention deleted offsets {position} to {extent.start - 1} of {place} before they were recorded. "
                "Going on would hide the gap, and a lost default would read as a good loan. Record into a new --out."
            )
        return range(position, max(position, extent.stop))

    def _add(self, part: _Part, batch: list[Message]) -> None:
        """Records become columns at once, since the garbage collector would keep tracing them."""
        topic = self._short(batch[0].topic)
        if topic == BUNDLES:
            for record in batch:
                self._keep_bundle(record)
        else:
            part.tables[topic].append(table := as_table(topic, batch))
            part.size_bytes += table.estimated_size()
        part.read_to[topic, batch[0].partition] = batch[-1].offset + 1

    def _keep_bundle(self, record: Message) -> None:
        try:
            unpack_bundle((record.key or b"").decode(errors="replace"), record.value or b"", self._folder / BUNDLES)
        except UserError as error:
            notice(f"Not keeping a published bundle: {error}")

    def _write(self, part: _Part, whole_at_ms: int | None = None) -> None:
        entry = self.journal.entry
        for (topic, partition), offset in part.read_to.items():
            entry.positions[topic][partition] = offset
        tables = {topic: pl.concat(pieces) for topic, pieces in part.tables.items()}
        if APPLICANTS in tables:
            self._erasures = erasures_in([tables[APPLICANTS].lazy()], self._erasures)
            entry.pending_erasures.update(tables[APPLICANTS].filter("erase")["applicant_id"])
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
        self.journal.commit(
            {
                self._folder / topic / name: without_erased(
                    topic, table.lazy(), self._erasures, now_ms() - entry.hold_ms
                )
                for topic, table in tables.items()
                if len(table)
            }
        )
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
            swept = TABLE_TOPICS if entry.pending_erasures else HELD
            held_from_ms = now_ms() - entry.hold_ms
            parts = dict(
                part for topic in swept for part in rewrites(self._folder, topic, self._erasures, held_from_ms)
            )
            entry.pending_erasures, entry.tidied_on = set(), today
            self.journal.commit(parts)

    def _merge_days(self, topic: str, today: str) -> None:
        for day in (self._folder / topic).glob("*-*-*"):
            if day.name < today and len(parts := sorted(day.glob("*.parquet"))) > 1:
                self.journal.commit({**dict.fromkeys(parts), parts[0]: scan_parquet(*parts)})
