"""Reads a batch of a table's cells as ids, numbers and flags, and says where one is wrong."""

import json
from collections.abc import Sequence
from dataclasses import dataclass

import polars as pl

from lendstream.events.inputs import MAX_ID_LENGTH
from lendstream.history.columns import Kind
from lendstream.history.mapping.fields import Source
from lendstream.history.mapping.numbers import number
from lendstream.history.mapping.tables import Table, cell

# What databases and spreadsheets write for nothing. "NA" may also be a country or a name, so text keeps it.
_NULLS = ["NULL", "null", "\\N", "#N/A", "NaN", "nan", "NaT", "<NA>"]
NO_VALUE = [*_NULLS, "NA", "N/A", "n/a", "None"]
FLAGS = dict.fromkeys(("true", "t", "yes", "y", "1"), True) | dict.fromkeys(("false", "f", "no", "n", "0"), False)


def matches(column: str, values: list[str]) -> pl.Expr:
    """Whatever the letter case. An empty text matches a missing value."""
    text = pl.col(cell(column)).str.to_lowercase()
    blanks = [value.lower() for value in _NULLS] if "" in values else []
    return text.fill_null("").is_in([*(value.strip().lower() for value in values), *blanks])


@dataclass(frozen=True)
class Cells:
    table: Table
    rows: pl.DataFrame
    decimal: str

    def compute(self, values: pl.Expr) -> pl.Series:
        return self.rows.with_columns(computed=values)["computed"]

    def refuse(self, columns: Sequence[str], wrong: pl.Series, expected: str, remedy: str) -> None:
        if wrong.any():
            row = self.rows.filter(wrong).head(1)
            found = " ".join(row[cell(column)][0] or "" for column in columns).strip()
            shown = f", found {found[:80]!r}" if found else ", found nothing" if columns else ""
            raise self.table.error(row, columns, f"expected {expected}{shown}. {remedy}")

    def require(self, columns: Sequence[str], values: pl.Series, field: str) -> None:
        if values.has_nulls():
            first = self.rows.filter(values.is_null()).head(1)
            empty = next((column for column in columns if first[cell(column)][0] is None), columns[0])
            unless = f"unless = {{ {json.dumps(empty)} = {json.dumps(first[cell(empty)][0] or '')} }}"
            self.refuse(
                columns, values.is_null(), f"a value for {field}", f"Fill it in, or leave such rows out: {unless}."
            )

    def text(self, source: Source) -> pl.Series:
        """Null if any of the source's columns is. Its `values` are not applied."""
        if source.value is not None:
            return self.compute(pl.lit(source.value))
        parts = (pl.when(~pl.col(cell(column)).is_in(_NULLS)).then(cell(column)) for column in source.column)
        text = self.compute(pl.concat_str(parts, separator=":"))
        self.refuse(
            source.column,
            text.str.len_bytes() > MAX_ID_LENGTH,
            f"at most {MAX_ID_LENGTH} bytes",
            "Is it the right column?",
        )
        self.refuse(
            source.column,
            text.str.contains(r"^[0-9]([.,][0-9]+)?[eE]\+[0-9]+$"),
            "every digit of an id",
            "A spreadsheet has rounded it. Export the column again as text.",
        )
        return text

    def value(self, kind: Kind, column: str) -> pl.Series:
        text = self.rows[cell(column)]
        if kind == "text":
            self.refuse([column], text.str.len_bytes() > 100_000, "at most 100 KB of text", "Leave the column out.")
            return text
        if kind == "flag":
            return self.flags([column], text)
        decimal = "." if column in self.table.computed else self.decimal
        if decimal == "," and self.table.typed:
            doubtful = text.str.contains(r"^[+-]?[0-9]+\.[0-9]+$")
            self.refuse(
                [column], doubtful, "a decimal comma", 'If the cells hold numbers, set decimal = "." for this table.'
            )
        values = self.compute(number(pl.col(cell(column)), decimal, self.table.settings.strip))
        self.refuse(
            [column],
            values.is_null() & ~text.is_in(NO_VALUE),
            f'a number with "{decimal}" before its decimals',
            'Mend it, read the column as "text", or set `decimal`, `missing` (words for no value) '
            'or `strip` (signs such as "$" and "%").',
        )
        if (huge := values.abs() >= 2**53).any():
            whole = text.str.contains("^[0-9]+$")
            self.refuse([column], huge & whole, "a number below 2^53", 'If it is an id, read the column as "text".')
        return values

    def flags(self, columns: Sequence[str], text: pl.Series) -> pl.Series:
        values = text.str.to_lowercase().replace_strict(FLAGS, default=None, return_dtype=pl.Boolean)
        wrong = values.is_null() & ~text.is_in(NO_VALUE)
        self.refuse(columns, wrong, "true or false, yes or no, or 1 or 0", 'Mend it, or read the column as "text".')
        return values
