"""Runs the mapping's sections on a poll's messages, as an import runs them on a file's rows."""

from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import polars as pl

from lendstream.errors import UserError
from lendstream.events.inputs import VISITOR
from lendstream.history.mapping.files import Batch
from lendstream.history.mapping.loading import RowsError, message_table, needed_columns, read_formulas
from lendstream.history.mapping.mapped_events import LINKS, MappedEvent, mapped_events
from lendstream.history.mapping.messages import Message, MessageReader, as_columns, cell_text
from lendstream.history.mapping.schema import Applicants, Events, Interventions, Mapping, Rows
from lendstream.history.mapping.sections import SectionReader


class Converted(NamedTuple):
    """By each message's number: its events, or why it does not fit."""

    events: defaultdict[int, list[MappedEvent]]
    problems: dict[int, str]


class TableConverter:
    def __init__(self, mapping: Mapping, name: str) -> None:
        self._name, self._settings = name, mapping.settings_of(name)
        # Past contacts belong to a history. Live, Lendstream makes its own.
        self._sections = [rows for rows in mapping.readers_of(name) if not isinstance(rows, Interventions)]
        self._formulas = read_formulas(name, self._settings)
        used = [column for rows in self._sections for column in rows.columns()]
        self._columns = needed_columns(self._settings, self._formulas, used)
        self._reader = MessageReader(self._settings, self._columns)
        self._lone_flags = [
            flag for rows in self._sections if isinstance(rows, Applicants) for flag in _lone_flags(rows)
        ]
        # A wrong formula fails now, and not on each message.
        self._read({}, [])

    def convert(self, messages: dict[int, object]) -> Converted:
        """A message that does not fit gives no event, except that a refusal or an erasure is never lost."""
        converted, rows = Converted(defaultdict(list), {}), {}
        for number, message in messages.items():
            try:
                if (row := self._reader.row(message)) is not None:
                    rows[number] = row
            except (ValueError, RecursionError) as error:
                converted.problems[number] = str(error)
        for event in self._read_those_that_fit(rows, self._sections, converted.problems):
            converted.events[event.row or 0].append(event)
        unfit = {number: rows[number] for number in converted.problems if number in rows}
        for flag in self._lone_flags:
            for update in self._read_those_that_fit(unfit, [flag], {}):
                update.consent = {channel: False for channel, given in (update.consent or {}).items() if not given}
                # As a change record, it could pass for a repeat of a refusal that has been lifted since.
                update.changed_ms = None
                if update.consent or update.erase:
                    converted.events[update.row or 0].append(update)
        return converted

    def applicant_in(self, message: object) -> str | None:
        """Whose a message that does not fit is, as far as can be told. An erasure must find its dead letter."""
        try:
            row = self._reader.row(message) or {}
        except (ValueError, RecursionError):
            return None
        for field, prefix in (("applicant_id", ""), ("visitor_id", VISITOR)):
            for source in filter(None, (rows.sources().get(field) for rows in self._sections)):
                if source.column and all(parts := [cell_text(row.get(column)) for column in source.column]):
                    return prefix + ":".join(filter(None, parts))
        return None

    def _read_those_that_fit(
        self, rows: dict[int, Message], sections: Sequence[Rows], problems: dict[int, str]
    ) -> list[MappedEvent]:
        while rows:
            try:
                return self._read(rows, sections)
            except RowsError as error:
                problems |= error.problems()
                rows = {number: row for number, row in rows.items() if number not in problems}
            except (UserError, UnicodeError, pl.exceptions.PolarsError) as error:
                # A formula does not say on which row it failed.
                if len(numbered := list(rows.items())) == 1:
                    problems |= dict.fromkeys(rows, str(error))
                    break
                halves = numbered[: len(rows) // 2], numbered[len(rows) // 2 :]
                return [event for half in halves for event in self._read_those_that_fit(dict(half), sections, problems)]
        return []

    def _read(self, rows: dict[int, Message], sections: Sequence[Rows]) -> list[MappedEvent]:
        batch = Batch(pl.Series(list(rows), dtype=pl.Int64), as_columns(list(rows.values()), self._columns))
        table = message_table(self._name, self._settings, self._formulas, batch)
        cells, events = table.rows.collect(), []
        if len(cells) < len(rows):
            empty = batch.rows.filter(~batch.rows.is_in(cells["row"].implode())).to_frame("row")
            raise table.error(empty, (), f"the message has none of the columns of [tables.{self._name}]")
        for section in sections:
            found = SectionReader(section, table, self._settings.decimal or ".", dry_run=False).read(cells)
            events += mapped_events(section.topic if isinstance(section, Events) else LINKS, found)
        return events


def _lone_flags(section: Applicants) -> list[Applicants]:
    """A section for each consent and for the erasure. It reads only that and the person, so no other cell spoils it."""
    bare: dict[str, object] = dict.fromkeys(("time", "time_zone", "event_id", "order", "erase"))
    bare |= {"attributes": {}, "consent": {}}
    flags: list[dict[str, object]] = [{"consent": {channel: source}} for channel, source in section.consent.items()]
    if section.erase:
        flags.append({"erase": section.erase})
    return [section.model_copy(update=bare | flag) for flag in flags]


def converters_by_origin(mapping: Mapping) -> dict[str, list[TableConverter]]:
    """Several tables may read one topic."""
    found: dict[str, list[TableConverter]] = {}
    for name, table in mapping.tables.items():
        if table.origin:
            found.setdefault(table.origin, []).append(TableConverter(mapping, name))
    if not found:
        raise UserError('No table of the mapping is live. Give one a `topic`, as in topic = "clicks".')
    return found
