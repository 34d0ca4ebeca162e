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


def entry_writer(topic: str, kept: Iterable[str]) -> Callable[[Event], bytes]:
    """The function that makes an entry of the `kept` fields from an event of one topic."""
    topic_index, fields = INPUT_TOPICS.index(topic), set(kept) - {EVENT, LABELS.get(topic)}
    own = sorted(fields.intersection(OWN_FIELDS.get(topic, ())))
    attributes = frozenset(fields.difference(own))

    def write(event: Event) -> bytes:
        values = event.attributes
        if values and not attributes.issuperset(values):
            sent, values = values, {}
            for name in sent:
                if name in attributes:
                    values[name] = sent[name]
        if own:
            values = (values or {}) | {name: getattr(event, name) for name in own}
        label = event.action or event.outcome
        entry = encode((event.time, event.event_id, (topic_index, label, values)))
        if len(entry) <= MAX_TEXT_LENGTH:
            return entry
        short = {name: shorten(value) if isinstance(value, str) else value for name, value in (values or {}).items()}
        return encode((event.time, event.event_id, (topic_index, label and shorten(label), short)))

    return write
