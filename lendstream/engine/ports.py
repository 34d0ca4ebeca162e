"""What a host hands to the engine, and what it gets back."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol


class TopicPartition(NamedTuple):
    """A partition of a topic. The topic is named without its prefix."""

    topic: str
    partition: int


class Record(Protocol):
    """A Kafka record."""

    @property
    def offset(self) -> int: ...
    @property
    def timestamp(self) -> int: ...
    @property
    def key(self) -> bytes | None: ...
    @property
    def value(self) -> bytes | None: ...
    @property
    def headers(self) -> Sequence[tuple[str, bytes | None]]: ...


class FetchResult(NamedTuple):
    """What a fetch found in one topic partition. One with no new records and no new offsets can be left out."""

    topic: str
    partition: int
    records: Sequence[Record]
    # Where the next read starts: past these records, transaction markers and aborted records.
    next_offset: int
    # The last stable offset and the high-water mark. Both are `times.NEVER` while the partition cannot be read.
    stable_offset: int
    end_offset: int
    # All the records from `next_offset` to the stable offset, if the host has them but hands them over only later.
    upcoming: Sequence[Record] = ()


@dataclass(slots=True)
class Tally:
    """What one step did, for metrics. It holds no personal data."""

    # Events applied, by topic.
    events: Counter[str] = field(default_factory=Counter)
    # "late", "repeated", "rerouted", "dead", "erased" and "timed_out".
    irregular: Counter[str] = field(default_factory=Counter)
    # Issues in the applications that were scored, by field.
    input_issues: Counter[str] = field(default_factory=Counter)
    # "approve", "refer" and "decline".
    decisions: Counter[str] = field(default_factory=Counter)
    # By (rule, status).
    interventions: Counter[tuple[str, str]] = field(default_factory=Counter)
    # Each probability issued, by its field's name, such as "p_default".
    scores: defaultdict[str, list[float]] = field(default_factory=lambda: defaultdict(list))
    # The Kafka timestamp of each score's cause, by output topic.
    arrivals_ms: defaultdict[str, list[int]] = field(default_factory=lambda: defaultdict(list))


@dataclass(slots=True)
class StepResult:
    """The records and offsets to commit together with what the step wrote to its stores."""

    # (key, value) pairs, in order.
    outputs: defaultdict[TopicPartition, list[tuple[bytes | None, bytes]]] = field(
        default_factory=lambda: defaultdict(list)
    )
    # The first offset not yet processed, wherever it moved.
    positions: dict[TopicPartition, int] = field(default_factory=dict)
    tally: Tally = field(default_factory=Tally)
    # More was due than one transaction should carry. The next steps go on with it.
    unfinished: bool = False
    # The partitions whose state the outputs rest on, if that is known. The others' may be committed later.
    relies_on: set[int] | None = None


@dataclass(frozen=True, slots=True)
class PartitionStatus:
    """Where one partition stands, for metrics."""

    clock_ms: int | None
    caught_up: bool
    replaying: bool
    held: int
    parked: int
    # The Kafka timestamp of the earliest event that the merge holds back.
    oldest_held_ms: int | None
    # None until there is a deployment.
    bundle: str | None
