"""Polls the source topics of the active partitions."""

from collections.abc import Iterable, Set

from lendstream.engine.ports import FetchResult, TopicPartition
from lendstream.errors import UserError
from lendstream.events.topics import APPLICATIONS, SOURCE_TOPICS
from lendstream.streams.worker.batches import as_dead_letter
from lendstream.streams.worker.cluster import LOG_END, LOG_START, Cluster
from lendstream.streams.worker.fetcher import Fetcher
from lendstream.streams.worker.origin import START_AFRESH
from lendstream.times import NEVER

FETCH_BYTES = 2 << 20
# The second is for the applications that the first brought.
MAX_FETCHES_PER_POLL = 2


def source_lanes(partitions: Iterable[int]) -> list[TopicPartition]:
    return [(topic, partition) for topic in SOURCE_TOPICS for partition in partitions]


async def starting_offsets(
    cluster: Cluster, partitions: Iterable[int], positions: dict[TopicPartition, int], skip_lost: bool
) -> tuple[dict[TopicPartition, int], dict[TopicPartition, range]]:
    """Where to read each lane from, and the offsets that Kafka deleted before they were read."""
    lanes = source_lanes(partitions)
    starts, ends = await cluster.log_offsets(lanes, LOG_START), await cluster.log_offsets(lanes, LOG_END)
    begun = {partition for _, partition in positions}
    lost = {}
    for lane in lanes:
        place = f"{cluster.settings.topic(lane[0])} partition {lane[1]}"
        position = positions.get(lane, 0 if lane[1] in begun else starts[lane])
        if position > ends[lane]:
            raise UserError(
                f"{place} ends at offset {ends[lane]}, but the state has read it up to {position}: Kafka has lost "
                f"acknowledged messages. {START_AFRESH}"
            )
        if position < starts[lane]:
            lost[lane] = range(position, starts[lane])
            if not skip_lost:
                raise UserError(
                    f"{place} starts at offset {starts[lane]}, but the state has read it only up to {position}: "
                    "retention deleted messages that were never scored. Pass --skip-lost-input once to go on without "
                    f"them. Or, to have them in the windows: {START_AFRESH}"
                )
    return {lane: max(positions.get(lane, 0), starts[lane]) for lane in lanes}, lost


class SourceReader:
    """Hands over an application only after a later fetch has looked at the other topics.

    Brokers read lanes in no fixed order, so one fetch can hold an application but lack activity that Kafka had
    acknowledged before the application was sent.
    """

    def __init__(self, cluster: Cluster, offsets: dict[TopicPartition, int]) -> None:
        self.fetcher = Fetcher(cluster, "sources", offsets, FETCH_BYTES, as_dead_letter)
        # Whether the last fetch was too small for all that Kafka holds.
        self.backlog = False
        # The Kafka timestamp of the last message read from each lane.
        self.timestamps_ms: dict[TopicPartition, int] = {}
        self._withheld: dict[TopicPartition, FetchResult] = {}

    async def poll(self, paused: Set[TopicPartition]) -> list[FetchResult]:
        news: dict[TopicPartition, FetchResult] = {}
        for _ in range(MAX_FETCHES_PER_POLL):
            fresh = await self.fetcher.fetch(wait=not self._withheld, paused=paused)
            confirmed, self._withheld = self._withheld, {}
            for lane, fetched in confirmed.items():
                _merge(news, lane, fetched)
            self.backlog = False
            for lane, fetched in fresh.items():
                if fetched.next_offset < fetched.stable_offset < NEVER:
                    self.backlog = True
                if fetched.records:
                    self.timestamps_ms[lane] = fetched.records[-1].timestamp
                    if lane[0] == APPLICATIONS:
                        self._withheld[lane] = fetched
                        # Told of their times, the engine need hold back only what follows them.
                        upcoming = fetched.records if fetched.next_offset >= fetched.stable_offset else ()
                        fetched = fetched._replace(records=(), next_offset=fetched.records[0].offset, upcoming=upcoming)
                _merge(news, lane, fetched)
            if self.backlog or not self._withheld:
                break
        return list(news.values())


def _merge(news: dict[TopicPartition, FetchResult], lane: TopicPartition, later: FetchResult) -> None:
    earlier = news.get(lane)
    news[lane] = later._replace(records=[*earlier.records, *later.records]) if earlier and earlier.records else later
