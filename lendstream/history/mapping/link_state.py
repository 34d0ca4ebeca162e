"""What the linker remembers about visitors, people and applications."""

from collections.abc import Callable
from typing import Any, ClassVar, TypeVar

import msgspec

from lendstream.events.inputs import EARLIEST_MS
from lendstream.history.mapping.mapped_events import MappedEvent
from lendstream.store import Store
from lendstream.times import DAY_MS

# How long an anonymous action waits for its visitor to log in, and how many of a visitor's latest do.
VISITOR_MEMORY_MS, MOST_WAITING = 30 * DAY_MS, 1000
_WAITING = b"w"

_encode = msgspec.msgpack.Encoder().encode
_decode_event = msgspec.msgpack.Decoder(MappedEvent).decode


class _Record(msgspec.Struct, array_like=True):
    prefix: ClassVar[bytes]


class Alias(_Record):
    """A visitor or an application id. It stands for a person until it is linked to an applicant."""

    prefix = b"v"
    applicant_id: str | None = None
    is_shared: bool = False
    # Whether any event was sent under it.
    has_events: bool = False
    # The numbers of the first action that waits for a link, and of the next.
    first_waiting: int = 0
    next_waiting: int = 0
    last_ms: int = EARLIEST_MS


class Visit(msgspec.Struct, array_like=True):
    journey_id: str
    session: str | None
    gap_ms: int
    first_ms: int
    last_ms: int
    has_applied: bool = False


class Recent(_Record):
    """What a person has done lately."""

    prefix = b"r"
    applied_ms: int = EARLIEST_MS
    visits: list[Visit] = []


class Person(_Record):
    """What an erasure of the person must reach, and the hash of each kind of update that their row last gave."""

    prefix = b"p"
    aliases: list[str] = []
    applications: list[str] = []
    updates: dict[str, str] = {}


class Application(_Record):
    """The standing version's applicant, time and hash, and the hash of each outcome so far."""

    prefix = b"a"
    applicant_id: str | None = None
    time_ms: int = EARLIEST_MS
    content: str | None = None
    outcomes: dict[str, str] = {}


Record = TypeVar("Record", bound=_Record)
_DECODERS: dict[type, Callable[[bytes], Any]] = {
    kind: msgspec.msgpack.Decoder(kind).decode for kind in (Alias, Recent, Person, Application)
}


class LinkState:
    """Decoded records over a store. Those taken with `edit` are written by `save`."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self._open: dict[type, dict[str, Any]] = {kind: {} for kind in _DECODERS}
        self._edited: dict[type, dict[str, Any]] = {kind: {} for kind in _DECODERS}
        self._swept_to = Recent.prefix

    def read(self, kind: type[Record], name: str) -> Record:
        """The record, or an empty one."""
        if (record := self._open[kind].get(name)) is None:
            stored = self._store.get(kind.prefix + name.encode())
            record = self._open[kind][name] = _DECODERS[kind](stored) if stored else kind()
        return record

    def edit(self, kind: type[Record], name: str) -> Record:
        if (record := self._edited[kind].get(name)) is None:
            record = self._edited[kind][name] = self.read(kind, name)
        return record

    def delete(self, kind: type[_Record], name: str) -> None:
        if kind is Alias:
            self.take_waiting(name)
        self._open[kind].pop(name, None)
        self._edited[kind].pop(name, None)
        self._store.delete(kind.prefix + name.encode())

    def save(self) -> None:
        for kind, records in self._edited.items():
            for name, record in records.items():
                self._store.put(record.prefix + name.encode(), _encode(record))
            records.clear()
            self._open[kind].clear()

    def add_waiting(self, name: str, alias: Alias, action: MappedEvent) -> None:
        self._store.put(_waiting_key(name, alias.next_waiting), _encode(action))
        alias.next_waiting += 1
        if alias.next_waiting - alias.first_waiting > MOST_WAITING:
            self._store.delete(_waiting_key(name, alias.first_waiting))
            alias.first_waiting += 1

    def take_waiting(self, name: str) -> list[MappedEvent]:
        alias = self.edit(Alias, name)
        keys = [_waiting_key(name, number) for number in range(alias.first_waiting, alias.next_waiting)]
        actions = [_decode_event(stored) for stored in self._store.get_many(keys) if stored] if keys else []
        for key in keys:
            self._store.delete(key)
        alias.first_waiting = alias.next_waiting
        return actions

    def sweep(self, now_ms: int, limit: int) -> None:
        """Looks at the next `limit` records, and deletes those that can no longer matter. Call it after `save`."""
        found = self._store.scan(self._swept_to, _WAITING, limit)
        self._swept_to = found[-1][0] + b"\0" if len(found) == limit else Recent.prefix
        for key, stored in found:
            record = _DECODERS[Recent if key.startswith(Recent.prefix) else Alias](stored)
            if isinstance(record, Recent):
                last_ms = max([record.applied_ms, *(visit.last_ms for visit in record.visits)])
            else:
                last_ms = now_ms if record.applicant_id else record.last_ms
            if last_ms < now_ms - VISITOR_MEMORY_MS:
                self.delete(type(record), key[1:].decode())


def _waiting_key(name: str, number: int) -> bytes:
    return _WAITING + number.to_bytes(6) + name.encode()
