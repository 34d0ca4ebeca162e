"""An event as a section of the mapping gives it: complete but for what only other rows can tell."""

from hashlib import blake2b
from itertools import repeat
from typing import Any

import msgspec
import polars as pl

from lendstream.events import topics
from lendstream.events.decoding import Event
from lendstream.history.columns import attribute_column, attributes_among

# Stands for the topic of a row that only links a visitor to an applicant.
LINKS = "visitors"
# Starts the name of a column with the text of an attribute's values that could not be read.
UNREAD = "unread:"
# The order of events that have one time.
RANKS = {LINKS: 0, topics.APPLICANTS: 1, topics.ACTIVITY: 2, topics.APPLICATIONS: 3, topics.OUTCOMES: 4}

_encode = msgspec.msgpack.Encoder().encode


class MappedEvent(msgspec.Struct, omit_defaults=True, gc=False):
    topic: str
    # Which row it came from.
    row: int | None = None
    time: int | None = None
    event_id: str | None = None
    applicant_id: str | None = None
    application_id: str | None = None
    visitor_id: str | None = None
    session: str | None = None
    action: str | None = None
    outcome: str | None = None
    period: int | None = None
    time_zone: str | None = None
    erase: bool | None = None
    order: int | None = None
    once: bool | None = None
    gap_ms: int | None = None
    # The end of the day, if only that is known.
    until_ms: int | None = None
    # For a change record, when the database committed it.
    changed_ms: int | None = None
    # The same, if it changed a row that was there before.
    updated_ms: int | None = None
    attributes: dict[str, Any] | None = None
    consent: dict[str, bool] | None = None

    def content(self) -> str:
        """A hash of what the event says, apart from its ids and its time."""
        return digest(self.action, self.outcome, self.period, self.time_zone, self.erase, self.attributes, self.consent)

    def finished(self) -> Event:
        """For an event that has its time, its id and its applicant."""
        return Event(
            self.time or 0,
            self.event_id or "",
            self.applicant_id or "",
            self.attributes,
            self.application_id,
            self.action,
            self.outcome,  # type: ignore[arg-type]
            self.period,
            self.consent,
            self.time_zone,
            self.erase,
        )


def digest(*values: object) -> str:
    return blake2b(_encode(values), digest_size=10).hexdigest()


def mapped_events(topic: str, table: pl.DataFrame) -> list[MappedEvent]:
    """The rows that a `SectionReader` gave. One with no id gets one from what it says."""
    if table.is_empty():
        return []
    names = table.columns
    attributes = {name: attribute_column(kind, name) for kind, name in attributes_among(names)}
    consents = {name.removeprefix("consent:"): name for name in names if name.startswith("consent:")}
    plain = MappedEvent.__struct_fields__[1:-2]
    columns = [table[name].to_list() if name in names else repeat(None) for name in plain]
    events = list(
        map(MappedEvent, [topic] * len(table), *columns, *(_objects(table, of) for of in (attributes, consents)))
    )
    for name in (name for name in names if name.startswith(UNREAD)):
        for event, text in zip(events, table[name], strict=True):
            if text is not None:
                event.attributes = (event.attributes or {}) | {name.removeprefix(UNREAD): text}
    for event in events:
        if event.event_id is None:
            whose = event.applicant_id or event.visitor_id
            event.event_id = digest(topic, event.time, whose, event.application_id, event.content())
            if event.order is not None:
                # Events of equal time are ordered by id.
                event.event_id = f"{event.order:015}-{event.event_id}"
        if event.time is None:
            event.time = event.changed_ms
    return events


def _objects(table: pl.DataFrame, columns: dict[str, str]) -> list[Any]:
    if not columns:
        return [None] * len(table)
    objects: list[dict[str, Any]] = [{} for _ in range(len(table))]
    for name in sorted(columns):
        for found, value in zip(objects, table[columns[name]].to_list(), strict=True):
            if value is not None:
                found[name] = value
    return [found or None for found in objects]
