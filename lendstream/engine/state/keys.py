"""Where things are in a partition's store. The first byte is the kind; window stores keep their chunks under `t`."""

import hashlib
from zlib import crc32

import msgspec

# One of each in a partition.
PROGRESS = b"p"
DEPLOYMENT = b"d"
COVERAGE = b"v"
UPKEEP = b"u"
# Written whenever a person's events are removed from an entity, so that the host knows to compact its files.
LAST_ERASURE = b"l"

PERSON = b"a"
CONTACT = b"c"
ENTITY = b"e"
JOURNEY = b"j"
SUBMISSION = b"s"
PARKED = b"w"
ERASED = b"y"

# Timer queues.
TIMERS = b"qt"
ENTITY_REQUESTS = b"qe"
ENTITY_EXPIRY = b"qx"

# UTF-8 never holds this byte, so it ends an id without ambiguity.
_END = b"\xff"


class KeyParts(msgspec.Struct, gc=False):
    """A key's first id, which is an applicant's or a kind of entity, and what follows it."""

    first: str
    rest: bytes


def person(applicant_id: str) -> bytes:
    return PERSON + applicant_id.encode()


def contact(applicant_id: str) -> bytes:
    return CONTACT + applicant_id.encode()


def journey(applicant_id: str, application_id: str) -> bytes:
    return JOURNEY + applicant_id.encode() + _END + application_id.encode()


def submission(applicant_id: str, application_id: str) -> bytes:
    return SUBMISSION + applicant_id.encode() + _END + application_id.encode()


def parked(applicant_id: str, event_id: str) -> bytes:
    return PARKED + applicant_id.encode() + _END + event_id.encode()


def entity(by: str, value: bytes) -> bytes:
    return ENTITY + by.encode() + _END + value


def owner(entity_key: bytes, partition_count: int) -> int:
    """An entity's partition. No producer needs to know it, so the hash can be a quicker one than Kafka's."""
    return crc32(entity_key) % partition_count


def erased(applicant_id: str, salt: bytes) -> bytes:
    """The key of an erasure's cut-off. It outlives the person's data, so it holds only a salted hash of their id."""
    return salted(hashlib.sha256(applicant_id.encode()).digest(), salt)


def salted(id_hash: bytes, salt: bytes) -> bytes:
    return ERASED + hashlib.blake2b(id_hash, key=salt, digest_size=32).digest()


def split(key: bytes) -> KeyParts:
    first, _, rest = key[1:].partition(_END)
    return KeyParts(first.decode(), rest)


def span(prefix: bytes) -> tuple[bytes, bytes]:
    """The range of the keys that go on from this prefix with text."""
    return prefix, prefix + _END
