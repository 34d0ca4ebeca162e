"""Where things are in a partition's table. The first byte is the kind; tapes keep their sealed parts under `t`."""

import hashlib
from zlib import crc32

PROGRESS = b"p"
ROSTER = b"r"

PERSON = b"a"
CONTACT = b"c"
ENTITY = b"e"
JOURNEY = b"j"
PARKED = b"w"
ERASED = b"x"

# Agendas: queues in time order.
TIMERS = b"qt"
REROUTED = b"qr"
ENTITY_TASKS = b"qe"
ENTITY_EXPIRY = b"qx"
TIMEOUTS = b"qw"

# UTF-8 never holds this byte, so it ends an id without ambiguity.
_END = b"\xff"


def person(applicant_id: str) -> bytes:
    return PERSON + applicant_id.encode()


def contact(applicant_id: str) -> bytes:
    return CONTACT + applicant_id.encode()


def journey(applicant_id: str, application_id: str) -> bytes:
    return JOURNEY + applicant_id.encode() + _END + application_id.encode()


def parked(applicant_id: str, event_id: str) -> bytes:
    return PARKED + applicant_id.encode() + _END + event_id.encode()


def entity(by: str, value: bytes) -> bytes:
    return ENTITY + by.encode() + _END + value


def owner(entity_key: bytes, partition_count: int) -> int:
    """No producer needs to know an entity's partition, so the hash can be a quicker one than Kafka's."""
    return crc32(entity_key) % partition_count


def erased(applicant_id: str) -> bytes:
    """Outlives the person's data, so it holds only a hash of their id."""
    return ERASED + hashlib.sha256(applicant_id.encode()).digest()


def split(key: bytes) -> tuple[str, bytes]:
    """A key's first id, and what follows it."""
    first, _, rest = key[1:].partition(_END)
    return first.decode(), rest


def span(prefix: bytes) -> tuple[bytes, bytes]:
    """The range of the keys that go on from this prefix with text."""
    return prefix, prefix + _END
