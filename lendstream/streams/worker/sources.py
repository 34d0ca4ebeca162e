"""Polls the source topics of the active partitions, once it is sure that they still fit the state."""

import logging
from collections.abc import Mapping, Sequence, Set

import msgspec

from lendstream.engine.ports import FetchResult, TopicPartition
from lendstream.errors import UserError
from lendstream.store import Store
from lendstream.streams.topics import TopicLayout
from lendstream.streams.wire.batches import as_dead_letter
from lendstream.streams.wire.cluster import LOG_END, LOG_START, Cluster
from lendstream.streams.wire.fetch import Batches, Fetcher, read_range
from lendstream.streams.worker.topology import Processor, Topology
from lendstream.times import NEVER, now_ms

logger = logging.getLogger(__name__)

# On a backlog, a larger poll rewrites each busy applicant less often.
FETCH_BYTES = 4 << 20
# While some partition has live traffic, another's backlog is taken in steps that keep it waiting only briefly.
FETCH_BYTES_BESIDE_LIVE = 512 << 10
LIVE_FOR_MS = 1000
# The second releases what the first withheld.
MAX_FETCHES_PER_POLL = 2
ORIGIN_KEY = b"\0origin"
START_AFRESH = "Create topics under a new --prefix, and fill their state with `lendstream replay --warm`."


class SourceReader:
    """Hands over a record of the topic `read_last` only after a later fetch has looked at the other topics.

    Brokers read partitions in no fixed order, so one fetch can hold an application but lack activity that Kafka had
    acknowledged before the application was sent.
    """

    def __init__(self, cluster: Cluster, offsets: Mapping[TopicPartition, int], read_last: str | None) -> None:
        self.fetcher = Fetcher(cluster, "sources", offsets, FETCH_BYTES, as_dead_letter)
        # Whether the last fetch was too small for all that Kafka holds.
        self.backlog = False
        # Whether, besides, no partition that is caught up has lately had records, so that nobody waits for a step.
        self.only_backlog = False
        # For each partition that is not read to its end, about when its first unread record reached Kafka.
        self.unread_since_ms: dict[TopicPartition, int] = {}
        self._read_last = read_last
        self._withheld: Batches = {}
        self._live_at_ms = 0

    async def poll(self, paused: Set[TopicPartition], *, wait: bool = True) -> list[FetchResult]:
        batches: Batches = {}
        for _ in range(MAX_FETCHES_PER_POLL):
            fresh = await self.fetcher.fetch(wait=wait and not self._withheld, paused=paused)
            released, self._withheld = self._withheld, {}
            for partition, batch in released.items():
                _append(batches, partition, batch)
            self.backlog = any(batch.next_offset < batch.stable_offset < NEVER for batch in fresh.values())
            for partition, batch in fresh.items():
                self._note_lag(partition, batch)
                withhold = batch.records and partition.topic == self._read_last
                _append(batches, partition, self._withhold(partition, batch) if withhold else batch)
            if self.backlog or not self._withheld:
                break
        self._size_next_fetch(batches)
        return list(batches.values())

    def _size_next_fetch(self, batches: Batches) -> None:
        fetcher = self.fetcher
        behind = {each.partition for each in fetcher.offsets if fetcher.unread(each)} if self.backlog else ()
        if any(batch.records and batch.partition not in behind for batch in batches.values()):
            self._live_at_ms = fetcher.sent_ms
        is_live = abs(fetcher.sent_ms - self._live_at_ms) < LIVE_FOR_MS
        self.only_backlog = self.backlog and not is_live
        fetcher.max_bytes = FETCH_BYTES_BESIDE_LIVE if is_live and self.backlog else FETCH_BYTES

    def _withhold(self, partition: TopicPartition, batch: FetchResult) -> FetchResult:
        """Keeps the batch for later, and returns an empty one that announces its records."""
        self._withheld[partition] = batch
        # Told of their times, the engine need hold back only what follows them.
        upcoming = batch.records if batch.next_offset >= batch.stable_offset else ()
        return batch._replace(records=(), next_offset=batch.records[0].offset, upcoming=upcoming)

    def _note_lag(self, partition: TopicPartition, batch: FetchResult) -> None:
        if batch.next_offset >= batch.end_offset:
            self.unread_since_ms.pop(partition, None)
        elif batch.records and batch.next_offset < batch.stable_offset:
            self.unread_since_ms[partition] = batch.records[-1].timestamp
        elif batch.end_offset < NEVER and (batch.records or partition not in self.unread_since_ms):
            # Records behind an open transaction cannot be read, so their age counts from when they were noticed.
            self.unread_since_ms[partition] = self.fetcher.sent_ms


def _append(batches: Batches, partition: TopicPartition, later: FetchResult) -> None:
    earlier = batches.get(partition)
    if earlier and earlier.records:
        later = later._replace(records=[*earlier.records, *later.records])
    batches[partition] = later


async def starting_offsets(
    cluster: Cluster, sources: Sequence[TopicPartition], processor: Processor, skip_lost: bool, aligned: bool = True
) -> dict[TopicPartition, int]:
    """Where to read each source from. Records that Kafka deleted unread are an error, unless `skip_lost`.

    Sources that are `aligned` all began together. Otherwise, one that was never read may be a new one.
    """
    positions = processor.positions()
    starts, ends = await cluster.log_offsets(sources, LOG_START), await cluster.log_offsets(sources, LOG_END)
    begun = {partition for _, partition in positions if aligned}
    for source in sources:
        place, start = cluster.describe(source), starts[source]
        position = positions.get(source, 0 if source.partition in begun else start)
        if position > ends[source]:
            raise UserError(
                f"{place} ends at offset {ends[source]}, but the state has read it up to {position}: Kafka has lost "
                f"acknowledged messages. {START_AFRESH}"
            )
        if position < start and not skip_lost:
            raise UserError(
                f"{place} starts at offset {start}, but the state has read it only up to {position}: "
                "retention deleted messages that were never scored. Pass --skip-lost-input once to go on without "
                f"them. Or, to have them in the windows: {START_AFRESH}"
            )
        if position < start:
            logger.warning("Skipping %s:%d:%d-%d, which retention deleted unread.", *source, position, start - 1)
            oldest = await anext(read_range(cluster, source), None)
            processor.note_gap(source, oldest.timestamp if oldest else now_ms())
    return {source: max(positions.get(source, 0), starts[source]) for source in sources}


class _Origin(msgspec.Struct):
    partition_count: int
    topic_ids: dict[str, str]


def check_origin(store: Store, topology: Topology, layout: TopicLayout) -> None:
    """Ties a partition's state to the very topics that it was built on.

    The record is part of the state, so a worker on an empty disk finds it too.
    """
    partition_count = layout.topics[topology.changelog].partition_count
    current = _Origin(partition_count, {name: layout.topics[name].id for name in topology.sources})
    if (stored := store.get(ORIGIN_KEY)) is None:
        store.put(ORIGIN_KEY, msgspec.json.encode(current))
        return
    origin = msgspec.json.decode(stored, type=_Origin)
    if origin.partition_count != current.partition_count:
        raise UserError(
            f"the topics have {current.partition_count} partitions, but the state was built on "
            f"{origin.partition_count}, so applicants would be parted from their history. {START_AFRESH}"
        )
    for name, topic_id in current.topic_ids.items():
        if origin.topic_ids.get(name, topic_id) != topic_id:
            raise UserError(
                f"{topology.topics[name]} was deleted and created again, so the state's offsets no longer fit it. "
                f"{START_AFRESH}"
            )
