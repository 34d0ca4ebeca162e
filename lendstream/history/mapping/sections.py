"""Turns the rows of a table into the events of one section of the mapping."""

import json
import zoneinfo
from collections import Counter
from dataclasses import dataclass, field, replace
from functools import partial, reduce
from operator import and_

import polars as pl

from lendstream.events.values import NO_ID, NO_VALUE, NULLS, Scalar, as_category, fold
from lendstream.history.columns import attribute_column, is_word
from lendstream.history.mapping.cell_values import Cells, cells_match, filtered, translate, value_or_text
from lendstream.history.mapping.field_sources import Source, TimeSource, Unit, Wide
from lendstream.history.mapping.loading import Table, cell
from lendstream.history.mapping.mapped_events import UNREAD
from lendstream.history.mapping.messages import CHANGED_AT, OPERATION
from lendstream.history.mapping.numbers import number_codes
from lendstream.history.mapping.schema import Activity, Applications, Events, Outcomes, Rows, Visitors
from lendstream.history.mapping.timestamps import TimeReader
from lendstream.history.mapping.unknown_cells import UNAVAILABLE, UNKNOWN, has_unknown

_WHOSE = ("applicant_id", "visitor_id", "application_id")
_IDS = (*_WHOSE, "event_id", "session")


@dataclass
class Tally:
    """What became of a section's rows."""

    events: int = 0
    # Applications with nothing in the applicant's column.
    nameless: int = 0
    # Rows that gave no event, by cause.
    passed_over: Counter[str] = field(default_factory=Counter)
    unknown_outcomes: Counter[str] = field(default_factory=Counter)


class SectionReader:
    """Reads the rows of one section's table, a batch at a time."""

    def __init__(self, section: Rows, table: Table, decimal: str, *, dry_run: bool) -> None:
        self.section, self.tally = section, Tally()
        self._table, self._decimal, self._dry_run = table, decimal, dry_run
        # A live application is scored although a number or a flag is unreadable. The worker then refers it.
        self._tolerates = isinstance(section, Applications) and not table.paths
        self.times = (
            TimeReader(table, section.time) if isinstance(section, Events | Visitors) and section.time else None
        )

    def read(self, rows: pl.DataFrame) -> pl.DataFrame:
        """The fields that the section names, a column for each attribute, and the hints for later stages."""
        section = self.section
        wanted = [_may_match(rows[cell(column)], choices) for column, choices in section.where.items()]
        wanted += [~cells_match(rows[cell(column)], choices) for column, choices in section.unless.items()]
        if wanted:
            rows = self._keep(rows, reduce(and_, wanted), "left out by `where` or `unless`")
        has_changes = bool(self._table.settings.origin) and rows[cell(OPERATION)].count() > 0
        if has_changes and OPERATION not in section.where:
            rows = self._keep(rows, rows[cell(OPERATION)].ne_missing("d"), "that are deletions")
        if rows.is_empty():
            return pl.DataFrame()
        self._refuse_unknown(Cells(self._table, rows, self._decimal))
        if isinstance(section, Outcomes):
            rows = self._spread_outcomes(rows, section.outcome)
        if rows.is_empty():
            return pl.DataFrame()
        cells = Cells(self._table, rows, self._decimal)
        events = pl.DataFrame({name: self._field(cells, name, source) for name, source in section.sources().items()})
        if isinstance(section, Events):
            self._require_ids(section, cells, events)
            events = _beside(events, _hints(section, cells) | (_change_times(cells) if has_changes else {}))
            events = events if self._table.paths else events.hstack([rows["row"]])
            offsets = range(len(section.wide.offsets)) if section.wide else [0]
            pieces = [self._complete(section, cells, events, index) for index in offsets]
            events = pl.concat(pieces, how="diagonal") if section.wide else pieces[0]
        else:
            events = self._links(cells, events)
        self.tally.events += len(events)
        return events

    def missing_codes(self) -> dict[str, list[Scalar]]:
        """The codes for no value of each attribute that has any."""
        found: dict[str, list[Scalar]] = {}
        if isinstance(self.section, Events):
            for name, attribute in self.section.attributes.items():
                codes = self._table.missing_codes(column := self.section.attribute_columns(name)[0], attribute.missing)
                decimal = self._table.decimal_for(column) or self._decimal
                found[name] = number_codes(codes, decimal) if attribute.kind == "number" else list(codes)
        return {name: codes for name, codes in found.items() if codes}

    def _refuse_unknown(self, cells: Cells) -> None:
        section = self.section
        for column in section.columns():
            if has_unknown(text := cells.rows[cell(column)]):
                if self._tolerates and isinstance(section, Events):
                    texts = {name: each for name, each in section.attributes.items() if each.kind == "text"}
                    if column not in section.model_copy(update={"attributes": texts}).columns():
                        # The value has not changed, so there is no cause to refer the application.
                        replace(cells, rows=cells.rows.filter(text == UNAVAILABLE)).refuse_unknown(column)
                        continue
                cells.refuse_unknown(column)

    def _links(self, cells: Cells, links: pl.DataFrame) -> pl.DataFrame:
        is_whole = links["visitor_id"].is_not_null() & links["applicant_id"].is_not_null()
        links = self._keep(links, is_whole, "with no visitor or no applicant")
        cells = replace(cells, rows=filtered(cells.rows, is_whole))
        if isinstance(self.section, Visitors) and self.section.time and len(links):
            links = links.with_columns(self._time(self.section.time, cells)["time"])
        return links if self._table.paths else links.with_columns(cells.rows["row"])

    def _keep(self, rows: pl.DataFrame, wanted: pl.Series, cause: str) -> pl.DataFrame:
        if len(kept := filtered(rows, wanted)) < len(rows):
            self.tally.passed_over[cause] += len(rows) - len(kept)
        return kept

    def _spread_outcomes(self, rows: pl.DataFrame, source: Source) -> pl.DataFrame:
        """A row for each outcome that a status stands for."""
        cells = Cells(self._table, rows, self._decimal)
        meanings = self._meanings("outcome", source)
        text = cells.text(source, NO_VALUE)
        status = translate(text, _category, pl.String())
        status = status.fill_null("") if "" in meanings else status
        unknown = ~status.is_in(list(meanings))
        if self._dry_run:
            self.tally.unknown_outcomes += Counter(text.filter(unknown))
        else:
            remedy = "Say in `outcome.values` what it means; [] means nothing yet. --dry-run lists all such values."
            cells.refuse(source.column, unknown, "a known outcome", remedy)
        table = pl.DataFrame(
            [(key, outcome, len(outcomes) > 1) for key, outcomes in meanings.items() for outcome in outcomes],
            schema={"status": pl.String, "outcome": pl.String, "one_of_many": pl.Boolean},
            orient="row",
        )
        known = rows.with_columns(status=status).filter(~unknown.fill_null(False))
        spread = known.join(table, on="status", how="left", maintain_order="left_right")
        return self._keep(spread, spread["outcome"].is_not_null(), "with no outcome yet")

    def _meanings(self, name: str, source: Source) -> dict[str, list[str]]:
        choices = self.section.choices.get(name, ()) if isinstance(self.section, Events) else ()
        stated = {_category(key): texts for key, texts in (source.values or {}).items()}
        return {choice: [choice] for choice in choices} | stated

    def _field(self, cells: Cells, name: str, source: Source) -> pl.Series:
        if name == "outcome":
            return cells.rows["outcome"]
        # An action or a channel may really be called "none".
        text = cells.text(
            source, NO_ID if name in _IDS else NULLS if name in ("action", "channel", "rule") else NO_VALUE
        )
        if meanings := {key: texts[0] for key, texts in self._meanings(name, source).items()}:
            translated = translate(text, _category, pl.String()).fill_null("").replace_strict(meanings, default=None)
            wrong = translated.is_null() & text.is_not_null()
            cells.refuse(source.column, wrong, f"one of {', '.join(meanings):.200}", f"Add it to `{name}.values`.")
            text = translated
        if name == "period":
            period = text.str.replace(r"[.,]0+$", "").cast(pl.Int64, strict=False)
            # Loan tables fill the column for good loans too, often with 0.
            overdue = cells.rows["outcome"] == "overdue"
            wrong = overdue & text.is_not_null() & ~period.is_between(1, 10_000).fill_null(False)
            cells.refuse(source.column, wrong, "an instalment's number, from 1", "Mend it, or leave it empty.")
            return cells.compute(pl.when(overdue).then(period))
        if name == "time_zone":
            wrong = ~text.is_in(list(zoneinfo.available_timezones()))
            cells.refuse(source.column, wrong, "an IANA name such as Europe/Prague", "Translate it with `values`.")
        return cells.flags(source.column, text) if name == "erase" or name.startswith("consent:") else text

    def _require_ids(self, section: Events, cells: Cells, events: pl.DataFrame) -> None:
        sources = section.sources()
        for name, source in sources.items():
            if name == "event_id" or (
                name in type(section).model_fields and type(section).model_fields[name].is_required()
            ):
                cells.require(source.column, events[name], name)
        if isinstance(section, Applications):
            self._require_applicant(section, cells, events)
        given = [name for name in _WHOSE if name in sources]
        if all(events[name].has_nulls() for name in given):
            cells.require(sources[given[0]].column, events.select(pl.coalesce(given)).to_series(), given[0])

    def _require_applicant(self, section: Applications, cells: Cells, events: pl.DataFrame) -> None:
        """An application whose applicant was lost on the way would pass for a new person's, with a clean record."""
        source, is_live = section.applicant_id, bool(self._table.settings.origin)
        if source is None or not (people := events["applicant_id"]).has_nulls():
            return
        self.tally.nameless += people.null_count()
        for column in source.column:
            text = cells.rows[cell(column)]
            # Files write NULL or NA for an empty cell. A message has a null of its own.
            is_placeholder = cells.compute(is_word(pl.lit(text), NO_ID if is_live else NO_ID - NO_VALUE))
            is_nobody = text.is_null() & (events["visitor_id"].is_null() if "visitor_id" in events else True)
            wrong = people.is_null() & (is_placeholder.fill_null(False) | (is_nobody & is_live))
            wrong &= ~cells_match(text, source.missing)
            if wrong.any():
                word = json.dumps(text.filter(wrong)[0] or "")
                cells.refuse(
                    [column],
                    wrong,
                    "an applicant's id",
                    "Without one, their earlier events would not count. Give the real id or, if such rows are of new "
                    f"people, write applicant_id = {{ column = {json.dumps(column)}, missing = {word} }}.",
                )

    def _complete(self, section: Events, cells: Cells, events: pl.DataFrame, index: int) -> pl.DataFrame:
        """Adds the time and attributes, for one offset if the table is wide."""
        attributes, repeated = {}, []
        for name, attribute in section.attributes.items():
            columns = section.attribute_columns(name)
            target = attribute_column(attribute.kind, name)
            reading = attribute.kind, columns[index % len(columns)], attribute.missing
            if self._tolerates and attribute.kind != "text":
                attributes[target], unread = value_or_text(cells, *reading)
                attributes |= {} if unread is None else {UNREAD + name: unread}
            else:
                attributes[target] = cells.value(*reading)
            repeated += [target] * (len(columns) > 1)
        undated = [pl.Series("time", dtype=pl.Int64).clear(len(events))]
        times = self._time(section.time, cells, section.wide, index) if section.time else undated
        events = _beside(events.hstack(list(times)), attributes)
        if isinstance(section, Applications) and self._table.paths:
            events = events.with_columns(position=cells.rows["file"].cast(pl.Int64) * 2**40 + cells.rows["row"])
        if "event_id" in events.columns and (section.wide or isinstance(section, Outcomes)):
            # One row's id has to tell its several events apart.
            event_id = pl.col("event_id") + (f":{section.wide.offsets[index]}" if section.wide else "")
            if isinstance(section, Outcomes):
                # A live row keeps its id while its status changes.
                is_ambiguous = cells.rows["one_of_many"] | bool(self._table.settings.origin)
                event_id += pl.when(is_ambiguous).then(":" + pl.col("outcome")).otherwise(pl.lit(""))
            events = events.with_columns(event_id)
        if not repeated:
            return events
        filled = events.select(pl.any_horizontal(pl.col(name).is_not_null() for name in repeated)).to_series()
        return self._keep(events, filled, "empty for one of the `wide` offsets")

    def _time(self, source: TimeSource, cells: Cells, wide: Wide | None = None, index: int = 0) -> pl.DataFrame:
        assert self.times is not None
        text = cells.compute(self.times.given_text)
        cells.require(source.column, text, "time")
        shifts: list[tuple[pl.Series, Unit]] = []
        if isinstance(source.plus, str) and source.unit:
            shifts.append((cells.value("number", source.plus), source.unit))
            cells.require([source.plus], shifts[0][0], "time")
        elif source.unit:
            shifts.append((cells.compute(pl.lit(source.plus, pl.Float64)), source.unit))
        if wide:
            shifts.append((cells.compute(pl.lit(wide.offsets[index], pl.Float64)), wide.unit))
        return self.times.read(text, shifts, partial(cells.refuse, source.column))


def _may_match(text: pl.Series, choices: list[str]) -> pl.Series:
    """A row is not left out for a cell that is unknown."""
    found = cells_match(text, choices)
    return found | (text >= UNKNOWN).fill_null(False) if has_unknown(text) else found


def _beside(events: pl.DataFrame, columns: dict[str, pl.Series]) -> pl.DataFrame:
    return events.hstack([values.alias(name) for name, values in columns.items()])


def _category(text: str) -> str:
    return as_category(text) or fold(text)


def _change_times(cells: Cells) -> dict[str, pl.Series]:
    """When each change record was committed, and that again for those that change a row which was there before."""
    changed_ms = cells.rows[cell(CHANGED_AT)].cast(pl.Int64, strict=False)
    operation = cells.rows[cell(OPERATION)]
    is_first = operation.ne_missing("u") & operation.ne_missing("d")
    return {"changed_ms": changed_ms, "updated_ms": changed_ms.set(is_first, None)}


def _hints(section: Events, cells: Cells) -> dict[str, pl.Series]:
    """The section's settings that the finishing steps need, as columns."""

    def constant(value: int) -> pl.Series:
        return pl.Series([value]).new_from_index(0, len(cells.rows))

    hints: dict[str, pl.Series] = {}
    if section.order:
        order = cells.value("number", section.order)
        wrong = (~order.is_between(0, 10**15 - 1) | (order % 1 != 0)).fill_null(True)
        cells.refuse([section.order], wrong, "a whole number from 0", "Choose another column for `order`.")
        hints["order"] = order.cast(pl.Int64)
    if isinstance(section, Applications | Outcomes) and section.once:
        hints["once"] = constant(True)
    if isinstance(section, Activity) and section.journey:
        hints["gap_ms"] = constant(section.journey.gap_ms)
    if isinstance(section, Activity) and section.cut_ms is not None:
        hints["cut_ms"] = constant(section.cut_ms)
    return hints
