"""Reads a batch of a table's cells as ids, numbers and flags, and says where one is wrong.

A poll of ingest is a few rows, for which each Polars query costs as much as for thousands. So the usual path makes few
queries, and otherwise uses the methods of a Series that need none, such as comparisons, `filter` and `count`.
"""

import json
from collections.abc import Callable, Collection, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import lru_cache

import polars as pl

from lendstream.events.inputs import MAX_ID_LENGTH
from lendstream.events.values import FLAGS, NO_VALUE, NULLS, UnreadableError, as_flag, as_number, fold, matches
from lendstream.history.columns import Kind, holds_code, is_spelling, is_word
from lendstream.history.mapping.field_sources import Source
from lendstream.history.mapping.loading import Table, cell, without_missing
from lendstream.history.mapping.numbers import PLAIN, SPELLINGS, number_codes, read_numbers, without_signs
from lendstream.history.mapping.unknown_cells import UNKNOWN, cause_of, has_unknown

# Up to this many cells are quicker to test one by one.
_FEW = 200


def cells_match(text: pl.Series, choices: list[str]) -> pl.Series:
    """Whether each cell is one of the choices, in any spelling. An empty choice matches a missing value."""
    words, test = _matcher(tuple(choices))
    if len(text) <= _FEW:
        return pl.Series([test(value or "") for value in text.to_list()], dtype=pl.Boolean)
    return is_spelling(text.fill_null(""), [*words, *FLAGS], test)


@lru_cache(maxsize=1024)
def _matcher(choices: tuple[str, ...]) -> tuple[set[str], Callable[[str], bool]]:
    words = {*map(fold, choices), *(NULLS if "" in choices else ())}
    return words, lambda value: fold(value) in words or any(matches(value, choice) for choice in choices)


def _joined_text(columns: tuple[str, ...], blanks: frozenset[str]) -> pl.Expr:
    """The columns' cells with colons between. Null if any holds one of `blanks`."""
    parts = [pl.when(~is_word(text, blanks)).then(text) for text in map(pl.col, map(cell, columns))]
    return pl.concat_str(parts, separator=":") if len(parts) > 1 else parts[0]


@lru_cache(maxsize=1024)
def _checked_text(columns: tuple[str, ...], blanks: frozenset[str]) -> list[pl.Expr]:
    """The joined text, its length, and whether a spreadsheet has rounded it."""
    whole = pl.concat_str(map(cell, columns), separator=":") if len(columns) > 1 else pl.col(cell(columns[0]))
    is_rounded = whole.str.contains(r"^[0-9]([.,][0-9]+)?[eE]\+[0-9]+$")
    return [
        _joined_text(columns, blanks).alias("text"),
        whole.str.len_bytes().alias("bytes"),
        is_rounded.alias("rounded"),
    ]


def filtered(rows: pl.DataFrame, wanted: pl.Series) -> pl.DataFrame:
    """`rows.filter(wanted)`, with no query."""
    if (count := wanted.sum()) == len(rows):
        return rows
    return pl.DataFrame([column.filter(wanted) for column in rows]) if count else rows.clear()


def translate(text: pl.Series, read: Callable[[str], object], dtype: pl.DataType) -> pl.Series:
    """Reads each distinct cell once."""
    distinct = text.drop_nulls().unique()
    return text.replace_strict(distinct, pl.Series(map(read, distinct), dtype=dtype), default=None, return_dtype=dtype)


def has_value(text: pl.Series) -> pl.Series:
    """Whether each cell holds more than a word for no value, such as NA."""
    return text.to_frame("text").select(~is_word(pl.col("text"), NO_VALUE).fill_null(True)).to_series()


def _unread(text: pl.Series, values: pl.Series) -> pl.Series:
    """Whether each cell holds something, but gave no value. Empty if all gave one."""
    if values.count() == text.count():
        return pl.Series(dtype=pl.Boolean)
    return has_value(text.set(values.is_not_null(), None))


def read_flag(text: str) -> bool | None:
    """None for what is no flag."""
    with suppress(UnreadableError):
        return as_flag(text)
    return None


@dataclass(frozen=True)
class Cells:
    """A batch of a table's rows. `decimal` is the mark before the decimals of its numbers."""

    table: Table
    rows: pl.DataFrame
    decimal: str

    def compute(self, values: pl.Expr) -> pl.Series:
        return self.rows.with_columns(computed=values)["computed"]

    def refuse(self, columns: Sequence[str], wrong: pl.Series, expected: str, remedy: str) -> None:
        if wrong.any():
            rows = self.rows.filter(wrong)

            def problem(index: int) -> str:
                found = " ".join(rows[cell(column)][index] or "" for column in columns).strip()
                shown = f", found {found[:80]!r}" if found else ", found nothing" if columns else ""
                return f"expected {expected}{shown}. {remedy}"

            raise self.table.error(rows, columns, problem)

    def refuse_unknown(self, column: str) -> None:
        if has_unknown(self.rows[name := cell(column)]):
            rows = self.rows.filter(self.rows[name] >= UNKNOWN)
            raise self.table.error(rows, [column], lambda at: f"expected a value, found {cause_of(rows[name][at])}.")

    def require(self, columns: Sequence[str], values: pl.Series, name: str) -> None:
        if values.has_nulls():
            first = self.rows.filter(values.is_null()).head(1)
            empty = next((column for column in columns if first[cell(column)][0] is None), columns[0])
            unless = f"unless = {{ {json.dumps(empty)} = {json.dumps(first[cell(empty)][0] or '')} }}"
            self.refuse(
                columns, values.is_null(), f"a value for {name}", f"Fill it in, or leave such rows out: {unless}."
            )

    def text(self, source: Source, blanks: frozenset[str] = NULLS) -> pl.Series:
        """The source's text, before its `values` are applied. Null if any of its columns holds one of `blanks`."""
        if source.value is not None:
            return self.compute(pl.lit(source.value))
        # A word such as "None" keeps the meaning that `values` gives it.
        blanks = blanks - set(map(fold, source.values or ())) | {""}
        rows = self.rows
        if source.missing:
            rows = rows.with_columns(without_missing(rows[cell(column)], source.missing) for column in source.column)
        text, length, is_rounded = rows.select(_checked_text(tuple(source.column), blanks))
        if (too_long := length > MAX_ID_LENGTH).any():
            too_long &= text.is_not_null()
            self.refuse(source.column, too_long, f"at most {MAX_ID_LENGTH} bytes", "Is it the right column?")
        self.refuse(
            source.column,
            is_rounded,
            "every digit of an id",
            "A spreadsheet has rounded it. Export the column again as text.",
        )
        return text

    def value(self, kind: Kind, column: str, missing: Sequence[str] = ()) -> pl.Series:
        """An attribute's values. `missing` are its own codes for no value."""
        text = without_missing(self.rows[cell(column)], list(missing))
        if kind == "text":
            self.refuse([column], text.str.len_bytes() > 100_000, "at most 100 KB of text", "Leave the column out.")
            return text
        if kind == "flag":
            return self.flags([column], text)
        decimal = self.table.decimal_for(column) or self.decimal
        if decimal == "," and self.table.typed:
            doubtful = text.str.contains(r"^[+-]?[0-9]+\.[0-9]+$")
            self.refuse(
                [column], doubtful, "a decimal comma", 'If the cells hold numbers, set decimal = "." for this table.'
            )
        values = read_numbers(text, decimal, self.table.settings_for(column).strip)
        self.refuse(
            [column],
            _unread(text, values),
            "a plain number, such as 1200.5" if decimal == PLAIN else f'a number with "{decimal}" before its decimals',
            'Mend it, read the column as "text", or set `decimal`, `missing` (words for no value) '
            'or `strip` (signs such as "$" and "%").',
        )
        if (huge := (values >= 2**53) | (values <= -(2**53))).any():
            whole = text.str.contains("^[0-9]+$")
            self.refuse([column], huge & whole, "a number below 2^53", 'If it is an id, read the column as "text".')
        codes = self.table.missing_codes(column, missing)
        return values.set(holds_code(values, number_codes(codes, decimal)), None) if codes else values

    def flags(self, columns: Sequence[str], text: pl.Series) -> pl.Series:
        values = translate(text, read_flag, pl.Boolean())
        wrong = _unread(text, values)
        self.refuse(columns, wrong, "true or false, yes or no, or 1 or 0", 'Mend it, or read the column as "text".')
        return values


@dataclass(frozen=True)
class _TolerantCells(Cells):
    """Notes the rows that `Cells` would refuse."""

    refused: list[pl.Series] = field(default_factory=list)

    def refuse(self, columns: Sequence[str], wrong: pl.Series, expected: str, remedy: str) -> None:
        if wrong.any():
            self.refused.append(wrong)


def value_or_text(cells: Cells, kind: Kind, column: str, missing: Sequence[str]) -> tuple[pl.Series, pl.Series | None]:
    """An attribute's values and, if some cannot be read, a text for each of those that a worker cannot read either."""
    tolerant = _TolerantCells(cells.table, cells.rows, cells.decimal)
    values = tolerant.value(kind, column, missing)
    if not tolerant.refused:
        return values, None
    wrong = pl.select(pl.any_horizontal(map(pl.lit, tolerant.refused)).fill_null(False)).to_series()
    return values.set(wrong, None), translate(cells.rows[cell(column)].set(~wrong, None), _unreadable, pl.String())


def _unreadable(text: str) -> str:
    text = (f"found {cause_of(text)}" if text >= UNKNOWN else text)[:MAX_ID_LENGTH]
    try:
        as_number(text)
    except UnreadableError:
        return text
    # A worker would take "1.200" for 1.2, although the mapping has decimal commas.
    return f"{text} (unreadable)"


def decimal_mark(table: Table, columns: Collection[str]) -> str:
    """The mark that the table's numbers bear out. Raises if they read differently under each."""
    columns = [column for column in dict.fromkeys(columns) if not table.decimal_for(column)]
    if not columns:
        return table.settings.decimal or "."
    texts = {
        column: without_signs(pl.col(cell(column)), table.settings_for(column).strip).str.strip_chars("()+- ")
        for column in columns
    }
    fits = {
        mark: pl.sum_horizontal(text.str.contains(pattern).sum().cast(pl.Int64) for text in texts.values())
        for mark, pattern in SPELLINGS.items()
    }
    points, commas = table.rows.select(**fits).collect().row(0)
    if points != commas:
        return "." if points > commas else ","
    for column, text in texts.items():
        doubtful = text.str.contains(f"^[+-]?[1-9][0-9]{{0,2}}[{'.,' if table.regional else ','}][0-9]{{3}}$")
        if len(row := table.rows.filter(doubtful).head(1).collect()):
            raise table.error(
                row,
                [column],
                f"the mark in {row[cell(column)][0]!r} could be for decimals or for thousands. "
                f'Set `decimal` to "." or "," in [tables.{table.name}].',
            )
    return "."
