"""What partitions tell each other. On the exchange topic, a record is the state's format and a list of these."""

import msgspec

from lendstream.events import AttributeValue
from lendstream.times import NEVER


class _Message(msgspec.Struct, array_like=True, gc=False):
    pass


class Rerouted(_Message, tag=1):
    """An input that was on the wrong partition, as it was read."""

    time_ms: int
    mode: int
    # Waits until every partition has caught up at this wall time, if that is set.
    after_ms: int
    topic: str
    partition: int
    offset: int
    timestamp: int
    value: bytes | None
    key: bytes | None = None
    headers: tuple[tuple[str, bytes | None], ...] = ()


class EntityRow(_Message, tag=2):
    entity: bytes
    time_ms: int
    event_id: str
    entry: bytes


class EntityTask(_Message):
    """Waits until every partition has passed its time."""

    entity: bytes
    time_ms: int
    mode: int
    after_ms: int
    applicant_id: str
    event_id: str


class Query(EntityTask, tag=3):
    # The features' definitions travel along, as the receiver may be on another bundle.
    definitions: bytes
    plan: str
    reply_to: int


class Forget(EntityTask, tag=4):
    pass


class Answer(_Message, tag=5):
    parked: bytes
    plan: str
    by: str
    values: dict[str, AttributeValue]


class Reach(msgspec.Struct, array_like=True, gc=False):
    """How far one stage of one partition has come. Everything that it sent from before then precedes this."""

    until_ms: int = -NEVER
    replayed_until_ms: int = -NEVER
    # The wall time at which it had nothing left to read, if it is caught up.
    caught_up_at_ms: int = -NEVER


class Report(_Message, tag=6):
    partition: int
    routed: Reach
    applied: Reach
    rerouting_until_ms: int


Message = Rerouted | EntityRow | Query | Forget | Answer | Report
