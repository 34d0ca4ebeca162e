"""Pieces of the views that services keep of recent records."""

from typing import Generic, TypeVar

from lendstream.events.decoding import Event, InvalidEventError, event_decoder
from lendstream.streams.reading import Message

Key = TypeVar("Key")
Value = TypeVar("Value")


class Recent(Generic[Key, Value]):
    """A dictionary that knows how old the record behind each entry is."""

    def __init__(self) -> None:
        self._entries: dict[Key, tuple[int, Value]] = {}

    def __len__(self) -> int:
        return len(self._entries)

    def get(self, key: Key) -> Value | None:
        entry = self._entries.get(key)
        return None if entry is None else entry[1]

    def put(self, key: Key, value: Value, stamp_ms: int) -> None:
        self._entries[key] = stamp_ms, value

    def forget(self, before_ms: int) -> None:
        self._entries = {key: entry for key, entry in self._entries.items() if entry[0] >= before_ms}


class Erasures(Recent[str, int]):
    """Up to which event time each applicant has asked to be forgotten."""

    def note(self, update: Event, stamp_ms: int) -> None:
        if update.erase and not self.cover(update.applicant_id, update.time):
            self.put(update.applicant_id, update.time, stamp_ms)

    def cover(self, applicant_id: str, time_ms: int) -> bool:
        until_ms = self.get(applicant_id)
        return until_ms is not None and time_ms <= until_ms


def valid_event(topic: str, record: Message) -> Event | None:
    """None for a replay's mark, and for what the workers make a dead letter."""
    try:
        return event_decoder(topic)(record.value)
    except InvalidEventError:
        return None
