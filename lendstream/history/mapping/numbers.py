"""Reads numbers as people write them."""

from collections.abc import Collection

import polars as pl

from lendstream.history.mapping.tables import Table, cell

_SPACES = " '\N{RIGHT SINGLE QUOTATION MARK}\N{NO-BREAK SPACE}\N{NARROW NO-BREAK SPACE}"


def _spelling(decimal: str, thousands: str) -> str:
    # As in 12,34,567.
    lakhs = "(,[0-9]{2})*" if thousands == "," else ""
    grouped = f"[1-9][0-9]{{0,2}}{lakhs}([{thousands}{_SPACES}][0-9]{{3}})+"
    return f"^[+-]?(([0-9]+|{grouped})([{decimal}][0-9]*)?|[{decimal}][0-9]+)([eE][+-]?[0-9]+)?$"


_SPELLINGS = {".": _spelling(".", ","), ",": _spelling(",", ".")}


def _bare(text: pl.Expr, strip: list[str]) -> pl.Expr:
    text = text.str.replace("\N{MINUS SIGN}", "-", literal=True)
    return text.str.replace_many(strip, [""] * len(strip)).str.strip_chars() if strip else text


def number(text: pl.Expr, decimal: str, strip: list[str]) -> pl.Expr:
    """Null where the text is not a number with that decimal mark."""
    text = _bare(text, strip)
    digits = text.str.replace_all(f"[^0-9eE+\\-{decimal}]", "").str.replace(",", ".", literal=True)
    value = digits.cast(pl.Float64, strict=False)
    return pl.when(text.str.contains(_SPELLINGS[decimal]) & value.is_finite()).then(value)


def decimal_mark(table: Table, columns: Collection[str]) -> str:
    """The mark that the table's numbers bear out. Raises if they read differently under each."""
    columns = [column for column in dict.fromkeys(columns) if column not in table.computed]
    if table.settings.decimal or not columns:
        return table.settings.decimal or "."
    texts = {column: _bare(pl.col(cell(column)), table.settings.strip) for column in columns}
    fits = {
        mark: pl.sum_horizontal(text.str.contains(pattern).sum().cast(pl.Int64) for text in texts.values())
        for mark, pattern in _SPELLINGS.items()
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
