"""What partitions tell each other. On the exchange topic, a record is the state's format and a list of these."""

import msgspec

from lendstream.engine.time.watermark import END_OF_TIME, START_OF_TIME, Watermark
from lendstream.events.control import Mode, Span
from lendstream.events.values import Value


class _Message(msgspec.Struct, array_like=True, gc=False):
    pass


class Forwarded(_Message, tag=1):
    """An input record that was on the wrong partition, on its way to its applicant's."""

    applicant_id: str
    time_ms: int
    tie_breaker: str
    mode: Mode
    topic: str
    partition: int
    offset: int
    timestamp: int
    key: bytes | None
    value: bytes | None
    headers: tuple[tuple[str, bytes | None], ...] = ()


class EntityRow(_Message, tag=2):
    """An event for the windows of an entity that it names."""

    entity: bytes
    time_ms: int
    event_id: str
    entry: bytes


class EntityRequest(_Message):
    """Something to do at an entity, once every partition has sent the events before `time_ms`."""

    entity: bytes
    time_ms: int
    mode: Mode
    # Only watermarks that were true after this wall time count.
    newer_than_ms: int
    applicant_id: str
    event_id: str


class Query(EntityRequest, tag=3):
    """Asks for an application's features. Their definitions travel along, as the receiver may be on another bundle."""

    definitions: str
    plan: str
    reply_to: int
    application_id: str
    own_since_ms: int | None


class Forget(EntityRequest, tag=4):
    """Asks for an applicant's events to be removed."""


class Answer(_Message, tag=5):
    """The reply to a `Query`, for the application that is stored under the key `parked`."""

    parked: bytes
    plan: str
    by: str
    values: dict[str, Value]
    incomplete: list[str]


class Report(_Message, tag=6):
    """A partition's watermarks. It follows everything that the partition had sent when they were true."""

    partition: int
    # After its merge: what it has forwarded. And after its applicant stage: what it has sent to entities.
    routed: Watermark = Watermark()
    applied: Watermark = Watermark()
    clock_ms: int = START_OF_TIME
    forwarding_until_ms: int = 0
    wants_reply: bool = False
    # While it is behind only on topics that no entity keeps, hashes of the entities that its held events name.
    only_owes: list[int] | None = None

    def applied_for(self, entity_hash: int) -> Watermark:
        """`applied`, as it concerns one entity. A flood of clicks delays no device that it has nothing for."""
        if self.only_owes is None or entity_hash in self.only_owes:
            return self.applied
        return Watermark(END_OF_TIME, self.applied.replayed_ms, self.applied.as_of_ms)


class LiveEvent(msgspec.Struct, frozen=True, order=True, array_like=True):
    """When one of a topic's first live events arrived, and its own time."""

    arrived_ms: int
    time_ms: int


class CoverageUpdate(_Message, tag=7):
    """What one partition has learnt of a topic's coverage, which every partition needs to know."""

    topic: str
    first_live: tuple[LiveEvent, ...] = ()
    lost: Span | None = None
    # The partition whose applicants the lost events were, or None if they may have been any partition's.
    lost_on: int | None = None


Message = Forwarded | EntityRow | Query | Forget | Answer | Report | CoverageUpdate
