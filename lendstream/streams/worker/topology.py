"""What the host needs to know to run a step function."""

from collections.abc import Callable, Mapping, Sequence, Set
from dataclasses import dataclass
from typing import Protocol

from lendstream.engine.ports import FetchResult, StepResult, Tally, TopicPartition
from lendstream.store import Store


class Processor(Protocol):
    """A step function over the stores of one assignment. A subclass need only give `positions` and `step`.

    The host commits a step's outputs together with its writes to the stores. After any failure it builds a new
    processor from the last commit, so whatever must last, including the positions, belongs in the stores.
    """

    def positions(self) -> Mapping[TopicPartition, int]:
        """The first offset to read of each source partition. One that was never read is absent."""

    def step(self, batches: Sequence[FetchResult], now_ms: int) -> StepResult:
        """Does no I/O. `now_ms` is the wall time at which the batches' end offsets were true."""

    async def prepare(self, batches: Sequence[FetchResult]) -> None:
        """Does the I/O that the step on these batches needs."""
        return

    def paused(self) -> Set[TopicPartition]:
        """The source partitions not to fetch for now."""
        return frozenset()

    def note_gap(self, source: TopicPartition, until_ms: int) -> None:
        """Retention deleted unread records, up to this Kafka timestamp."""
        return

    def note_commit(self, tallies: Sequence[Tally]) -> None:
        """The steps with these tallies are committed."""
        return

    def report(self) -> Mapping[int, int]:
        """Updates its gauges. Returns, by partition, the Kafka timestamp of the oldest record that it holds back."""
        return {}


@dataclass(frozen=True, kw_only=True)
class Topology:
    """A consumer group, its topics and its processor. The sources and the changelog have equal partition counts."""

    group: str
    # Each topic's name in Kafka, by the short name that the other fields and the processor use.
    topics: Mapping[str, str]
    sources: Sequence[str]
    changelog: str
    # The topics that are written for other programs to read.
    outputs: Sequence[str]
    new_processor: Callable[[Mapping[int, Store]], Processor]
    # A source whose records are handed over only after all that the other sources acknowledged before them.
    read_last: str | None = None
    # A put of a key with one of these prefixes says that personal data was deleted, and must leave the disk too.
    erasure_keys: tuple[bytes, ...] = ()
    # All that these partitions of the state read, if that is more than their own partitions of `sources`.
    partitions_to_read: Callable[[Set[int]], list[TopicPartition]] | None = None

    def source_partitions(self, partitions: Set[int]) -> list[TopicPartition]:
        if self.partitions_to_read:
            return self.partitions_to_read(partitions)
        return [TopicPartition(topic, partition) for topic in self.sources for partition in sorted(partitions)]
