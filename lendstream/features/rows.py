"""How a tape writes an event down.

A row is the MessagePack of [topic, action or outcome, {field: value}]. It names its fields, so any feature set can
read it. An entry is [time, event_id, row], and entries are stored back to back.
"""

from collections.abc import Callable, Iterable
from typing import Any

import msgspec

from lendstream.events.decoding import Event
from lendstream.events.topics import INPUT_TOPICS
from lendstream.features.fields import EVENT, MAX_TEXT_LENGTH, OWN_FIELDS, shorten

encode = msgspec.msgpack.Encoder().encode
LABELS = {"activity": "action", "outcomes": "outcome"}


class Entry(msgspec.Struct, array_like=True, gc=False):
    time_ms: int
    event_id: str
    row: msgspec.Raw

    def readable(self) -> dict[str, Any]:
        topic_index, label, fields = msgspec.msgpack.decode(self.row)
        topic = INPUT_TOPICS[topic_index]
        labelled = {LABELS[topic]: label} if topic in LABELS else {}
        return {"topic": topic, "event_id": self.event_id, "time": self.time_ms, **labelled, "fields": fields or {}}


_decode_entries = msgspec.msgpack.Decoder(list[Entry]).decode


def split_entries(data: bytes, count: int) -> list[Entry]:
    return _decode_entries(b"\xdd" + count.to_bytes(4) + data)


def join_entries(entries: Iterable[Entry]) -> bytes:
    return b"".join(map(encode, entries))


def row_writer(topic: str, kept: Iterable[str]) -> Callable[[Event], bytes]:
    """The function that makes a row of the `kept` fields from an event of one topic."""
    topic_index, fields = INPUT_TOPICS.index(topic), set(kept) - {EVENT, LABELS.get(topic)}
    own = sorted(fields.intersection(OWN_FIELDS.get(topic, ())))
    attributes = frozenset(fields.difference(own))

    def write(event: Event) -> bytes:
        values = event.attributes
        if values and not attributes.issuperset(values):
            values = {name: value for name, value in values.items() if name in attributes}
        if own:
            values = (values or {}) | {name: getattr(event, name) for name in own}
        label = event.action or event.outcome
        row = encode((topic_index, label, values))
        if len(row) <= MAX_TEXT_LENGTH:
            return row
        short = {name: shorten(value) if isinstance(value, str) else value for name, value in (values or {}).items()}
        return encode((topic_index, label and shorten(label), short))

    return write
