"""The stored form of an event in a window store.

An entry is the MessagePack of [time, event_id, row], and entries are stored back to back. A row is
[kind, action or outcome, {field: value}]. It names its fields, so any feature set can read it. Values are stored as
they were sent, under the names that the features use.
"""

from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

import msgspec

from lendstream.config.features import APPLICANT, MAX_NAME_LENGTH
from lendstream.events.decoding import Event
from lendstream.events.topics import APPLICANTS, APPLICATIONS, INPUT_TOPICS, OUTCOMES
from lendstream.events.values import Value, as_category, comparable, fingerprint, fold, lookup
from lendstream.features.fields import (
    APPLICATION,
    EVENT,
    ID_FIELDS,
    LABELS,
    MAX_TEXT_LENGTH,
    OWN_FIELDS,
    kept_text,
    shorten,
)

encode = msgspec.msgpack.Encoder().encode
# A row's kind is its topic's index. A revision of an application has a kind of its own, which no feature reads.
REVISION = len(INPUT_TOPICS)
_TOPIC_OF_KIND = (*INPUT_TOPICS, APPLICATIONS)
# Among a row's fields, this one holds a hash of all that the event said, kept or not.
_CONTENT_HASH = "\0"
_MAX_REMEMBERED_NAMES = 4096


class Row(msgspec.Struct, array_like=True, gc=False):
    kind: int
    label: str | None
    fields: dict[str, Value] | None


_decode_row = msgspec.msgpack.Decoder(Row).decode


class Entry(msgspec.Struct, array_like=True, gc=False):
    time_ms: int
    event_id: str
    row: msgspec.Raw

    @property
    def topic(self) -> str:
        return _TOPIC_OF_KIND[_decode_row(self.row).kind]

    @property
    def fields(self) -> dict[str, Value]:
        return _decode_row(self.row).fields or {}

    def readable(self) -> dict[str, Any]:
        row, topic = _decode_row(self.row), self.topic
        labelled = {LABELS[topic]: row.label} if topic in LABELS else {"revision": True} if row.kind == REVISION else {}
        fields = {name: value for name, value in self.fields.items() if name != _CONTENT_HASH}
        return {"topic": topic, "event_id": self.event_id, "time": self.time_ms, **labelled, "fields": fields}

    def agrees_with(self, other: "Entry") -> bool:
        """Whether the two may be one event. Only fields that both hold are compared, since what is kept can change."""
        ours, theirs = self.fields, other.fields
        return (
            self.time_ms == other.time_ms
            and as_category(_decode_row(self.row).label) == as_category(_decode_row(other.row).label)
            and all(_is_same(name, ours[name], theirs[name]) for name in ours.keys() & theirs.keys())
        )


def _is_same(field: str, one: Value, other: Value) -> bool:
    return one == other if field in ID_FIELDS else comparable(one) == comparable(other)


decode_entry = msgspec.msgpack.Decoder(Entry).decode
_decode_entries = msgspec.msgpack.Decoder(list[Entry]).decode


def split_entries(data: bytes, count: int) -> list[Entry]:
    return _decode_entries(b"\xdd" + count.to_bytes(4) + data)


def join_entries(entries: Iterable[Entry]) -> bytes:
    return b"".join(map(encode, entries))


def find_entry(data: bytes, count: int, topic: str, event_id: str) -> Entry | None:
    entries = split_entries(data, count) if encode(event_id) in data else []
    return next((entry for entry in entries if entry.event_id == event_id and entry.topic == topic), None)


class OwnEvents(NamedTuple):
    """One application's submissions and outcomes, which its own windows leave out. None is before `since_ms`."""

    applicant_id: str
    application_id: str
    since_ms: int

    def others(self, data: bytes, count: int) -> list[Entry] | None:
        """The entries that are not among these events, or None if that is all of them."""
        application = shorten(self.application_id)
        if (encoded := encode(application)) not in data:
            return None
        kept = [
            entry
            for entry in split_entries(data, count)
            if encoded not in bytes(entry.row) or not self._includes(entry, application)
        ]
        return kept if len(kept) < count else None

    def _includes(self, entry: Entry, application: str) -> bool:
        # An applicant's own entries need not name the applicant.
        fields, person = entry.fields, shorten(self.applicant_id)
        is_ours = fields.get(APPLICATION) == application and fields.get(APPLICANT, person) == person
        return is_ours and entry.topic in (APPLICATIONS, OUTCOMES)


def entry_writer(
    topic: str, kept: Iterable[str], *, hashed: bool = False, revision: bool = False
) -> Callable[[Event], bytes]:
    """The function that makes an entry of the `kept` fields from an event of one topic.

    With `hashed`, the entry also holds a hash of the event's content, which tells a repeat from a reused id.
    """
    kind, fields = REVISION if revision else INPUT_TOPICS.index(topic), set(kept) - {EVENT, LABELS.get(topic)}
    own = sorted(fields.intersection(OWN_FIELDS.get(topic, ())))
    attributes = sorted(fields.difference(own))
    folded = Counter(map(fold, attributes))
    # An event with no names but these two kinds needs no folding.
    exact = frozenset(name for name in attributes if folded[fold(name)] == 1)
    unread: set[str] = set()

    def respell(sent: Mapping[str, Value]) -> dict[str, Value]:
        read = {name: value for name, value in sent.items() if fold(name) in folded}
        if len(unread) < _MAX_REMEMBERED_NAMES:
            unread.update(name for name in sent.keys() - read.keys() if len(name) <= MAX_NAME_LENGTH)
        if exact.issuperset(read):
            return read
        return {name: value for name in attributes if (value := lookup(read, name)) is not None}

    def write(event: Event) -> bytes:
        values = event.attributes
        if values and not exact.issuperset(values):
            sent, values = values, {}
            for name in sent:
                if name in exact:
                    values[name] = sent[name]
                elif name not in unread:
                    values = respell(sent)
                    break
        if own:
            values = (values or {}) | {name: getattr(event, name) for name in own}
        if hashed:
            values = (values or {}) | {_CONTENT_HASH: _content_hash(topic, event)}
        label = event.action or event.outcome
        entry = encode((event.time, event.event_id, (kind, label, values)))
        if len(entry) <= MAX_TEXT_LENGTH:
            return entry
        short = {
            name: kept_text(name, value) if isinstance(value, str) else value for name, value in (values or {}).items()
        }
        return encode((event.time, event.event_id, (kind, label and kept_text(LABELS[topic], label), short)))

    return write


def _content_hash(topic: str, event: Event) -> int:
    content: Mapping[str, Value] | None = event.attributes
    if topic == APPLICANTS:
        consents = {f"consent.{channel}": given for channel, given in (event.consent or {}).items()}
        content = {**consents, "time_zone": event.time_zone, "erase": event.erase or None}
    return int.from_bytes(fingerprint(content)[:7])
