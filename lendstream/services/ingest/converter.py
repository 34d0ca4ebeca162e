"""Runs the mapping's sections on a poll's messages, as an import runs them on a file's rows."""

from collections import defaultdict
from dataclasses import replace
from typing import NamedTuple

import polars as pl

from lendstream.errors import UserError
from lendstream.events.inputs import VISITOR
from lendstream.history.mapping.field_sources import Source
from lendstream.history.mapping.files import Batch
from lendstream.history.mapping.loading import (
    RowsError,
    Table,
    message_cells,
    message_table,
    needed_columns,
    read_formulas,
)
from lendstream.history.mapping.mapped_events import LINKS, MappedEvent, mapped_events
from lendstream.history.mapping.messages import Message, MessageReader, as_columns, cell_text
from lendstream.history.mapping.schema import Applicants, Events, Interventions, Mapping, Rows
from lendstream.history.mapping.sections import SectionReader
from lendstream.history.mapping.unknown_cells import UNKNOWN


class Converted(NamedTuple):
    """By each message's number: its events, and why it does not fit a section."""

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
        self._table = message_table(name, self._settings, self._formulas, self._columns)

    def convert(self, messages: dict[int, object]) -> Converted:
        """A section that a message does not fit gives no event, except that a refusal or an erasure is never lost."""
        converted, rows = Converted(defaultdict(list), {}), {}
        for number, message in messages.items():
            try:
                if (row := self._reader.row(message)) is not None:
                    rows[number] = row
            except (ValueError, RecursionError) as error:
                converted.problems[number] = str(error)
        if rows:
            self._convert_rows(rows, converted)
        return converted

    def applicant_in(self, message: object) -> str | None:
        """Whose a message that does not fit is, as far as can be told. An erasure must find its dead letter."""
        try:
            row = self._reader.row(message) or {}
        except (ValueError, RecursionError):
            return None
        for field, prefix in (("applicant_id", ""), ("visitor_id", VISITOR)):
            for source in filter(None, (rows.sources().get(field) for rows in self._sections)):
                parts = [cell_text(row.get(column)) or UNKNOWN for column in source.column]
                if parts and max(parts) < UNKNOWN:
                    return prefix + ":".join(parts)
        return None

    def _convert_rows(self, rows: dict[int, Message], converted: Converted) -> None:
        events, problems = converted
        try:
            batch = Batch(pl.Series(list(rows), dtype=pl.Int64), as_columns(list(rows.values()), self._columns))
            cells = message_cells(self._table, self._formulas, batch)
        except (UnicodeError, pl.exceptions.PolarsError) as error:
            if len(rows) == 1:
                problems |= dict.fromkeys(rows, str(error))
            else:
                for number, row in rows.items():
                    self._convert_rows({number: row}, converted)
            return
        if len(cells) < len(rows):
            empty = rows.keys() - cells["row"].to_list()
            problems |= dict.fromkeys(empty, f"the message has none of the columns of [tables.{self._name}]")
        table = replace(self._table, rows=cells.lazy())
        for section in self._sections:
            unfit: dict[int, str] = {}
            found = _read_those_that_fit(section, table, cells, unfit)
            if unfit and isinstance(section, Applicants):
                found += _refusals(section, table, cells.filter(pl.col("row").is_in(list(unfit))))
            for event in found:
                events[event.row or 0].append(event)
            for number, problem in unfit.items():
                problems.setdefault(number, problem)


def _read_those_that_fit(section: Rows, table: Table, cells: pl.DataFrame, unfit: dict[int, str]) -> list[MappedEvent]:
    """The section's events. Why each of the other rows gave none is put in `unfit`."""
    while len(cells):
        try:
            found = SectionReader(section, table, ".", dry_run=False).read(cells)
            return mapped_events(section.topic if isinstance(section, Events) else LINKS, found)
        except RowsError as error:
            unfit |= error.problems()
            cells = cells.filter(~pl.col("row").is_in(list(unfit)))
        except (UserError, pl.exceptions.PolarsError) as error:
            # This error does not say on which row it arose.
            if half := len(cells) // 2:
                parts = cells[:half], cells[half:]
                return [event for part in parts for event in _read_those_that_fit(section, table, part, unfit)]
            unfit[cells["row"][0]] = str(error)
            break
    return []


def _refusals(section: Applicants, table: Table, cells: pl.DataFrame) -> list[MappedEvent]:
    """The erasures and refusals in rows that do not fit. A consent that cannot be read counts as a refusal.

    Each flag is read with only its person, so that no other cell spoils it.
    """
    bare: dict[str, object] = dict.fromkeys(("time", "time_zone", "event_id", "order", "erase"))
    bare |= {"attributes": {}, "consent": {}}

    def read(rows: pl.DataFrame, unfit: dict[int, str], **flag: object) -> list[MappedEvent]:
        return _read_those_that_fit(section.model_copy(update=bare | flag), table, rows, unfit)

    updates = [update for update in read(cells, {}, erase=section.erase) if update.erase]
    for channel, source in section.consent.items():
        unread: dict[int, str] = {}
        given = read(cells, unread, consent={channel: source})
        updates += [update for update in given if update.consent == {channel: False}]
        unread_cells = cells.filter(pl.col("row").is_in(list(unread)))
        updates += read(unread_cells, {}, consent={channel: Source(value="false")})
    for update in updates:
        # As a change record, it could pass for a repeat of a refusal that has been lifted since.
        update.changed_ms = None
    return updates


def converters_by_origin(mapping: Mapping) -> dict[str, list[TableConverter]]:
    """Several tables may read one topic."""
    found: dict[str, list[TableConverter]] = {}
    for name, table in mapping.tables.items():
        if table.origin:
            found.setdefault(table.origin, []).append(TableConverter(mapping, name))
    if not found:
        raise UserError('No table of the mapping is live. Give one a `topic`, as in topic = "clicks".')
    return found
