"""Copies the columns that a mapping uses to disk, as text, where they can be read again cheaply."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from pathlib import Path

import polars as pl

from lendstream._util.progress import progress
from lendstream.errors import UserError
from lendstream.history.columns import holds_code
from lendstream.history.mapping.delimited import separator_of
from lendstream.history.mapping.files import find_files, open_file
from lendstream.history.mapping.formats import READERS, Batch
from lendstream.history.mapping.schema import TableSettings
from lendstream.history.spool import spool

# A column that every table has: the count of its rows so far.
ROW_NUMBER = "#row"


def cell(column: str) -> str:
    """The name under which a column's cells are kept. The prefix keeps Polars from reading it as a pattern."""
    return f"cell:{column}"


@dataclass(frozen=True)
class Table:
    """The cells of one of the mapping's tables."""

    name: str
    settings: TableSettings
    paths: list[Path]
    # `file` (an index into paths), `row` (as a spreadsheet would number it) and a cell for each column.
    rows: pl.LazyFrame
    row_count: int
    empty_rows: int
    # Whether the files are of a kind that is saved with decimal commas, so that 1.234 may be a whole number.
    regional: bool
    # Whether cells may have been numbers already, which are written here with a decimal point.
    typed: bool
    # The derived columns that hold numbers.
    computed: frozenset[str]

    def missing_codes(self, column: str, own: Sequence[str]) -> list[str]:
        """The codes for no value in a column: its own, and the table's unless the column is derived."""
        return [*own, *(() if column in self.settings.derive else self.settings.missing)]

    def error(self, row: pl.DataFrame, columns: Collection[str], problem: str) -> UserError:
        """An error that gives the file, row and columns of the first of these rows."""
        named = ", column " + " and ".join(f'"{column}"' for column in columns) if columns else ""
        return UserError(f"{self.paths[row['file'][0]]} row {row['row'][0]}{named}: {problem}")


def load_table(name: str, settings: TableSettings, folder: Path, columns: Collection[str]) -> Table:
    paths = find_files(folder, settings.file)
    formulas = {column: _formula(name, column, sql) for column, sql in settings.derive.items()}
    for index, (column, formula) in enumerate(formulas.items()):
        if early := set(formula.meta.root_names()) & set(list(formulas)[index:]):
            raise UserError(
                f"tables.{name}.derive.{column} uses {early.pop()!r} before it is derived. Rename or move it."
            )
    needed = [*columns, *(root for formula in formulas.values() for root in formula.meta.root_names())]
    wanted = [column for column in dict.fromkeys(needed) if column not in formulas and column != ROW_NUMBER]
    schema = {"file": pl.Int32, "row": pl.Int64, **{cell(column): pl.String for column in wanted}}
    pieces = [pl.LazyFrame(schema=schema)]
    row_count = empty_rows = 0
    regional = typed = False
    with progress(f"Reading {name}", sum(path.stat().st_size for path in paths)) as advance:
        for index, path in enumerate(paths):
            with open_file(path, settings) as file:
                regional |= file.format == "csv" and separator_of(file, settings) != ","
                typed |= file.format != "csv"
                position = 0
                for batch in READERS[file.format](file, settings, wanted):
                    rows = tidy(batch, settings)
                    pieces.append(spool(rows.select(pl.lit(index, pl.Int32).alias("file"), pl.all())))
                    row_count += len(rows)
                    empty_rows += len(batch[0]) - len(rows)
                    advance(-position + (position := file.position()))
    table = pl.concat(pieces)
    if ROW_NUMBER in needed:
        table = table.with_row_index("count", 1).with_columns(pl.col("count").cast(pl.String).alias(cell(ROW_NUMBER)))
    computed = set()
    for column, formula in formulas.items():
        table = _derive(name, table, column, formula)
        if table.collect_schema()[cell(column)].is_numeric():
            computed.add(column)
        table = table.cast({cell(column): pl.String})
    return Table(name, settings, paths, table, row_count, empty_rows, regional, typed, frozenset(computed))


def tidy(batch: Batch, settings: TableSettings) -> pl.DataFrame:
    """Trims the cells, makes missing ones null, and leaves out rows with nothing in any of them."""
    rows, columns = batch
    table = pl.DataFrame({"row": rows, **{cell(name): cells for name, cells in columns.items()}})
    trimmed = (pl.col(cell(name)).str.strip_chars() for name in columns)
    table = table.with_columns(pl.when(text != "").then(text) for text in trimmed)
    if settings.missing:
        table = table.with_columns(without_missing(table[cell(name)], settings.missing) for name in columns)
    return table.filter(pl.any_horizontal(pl.exclude("row").is_not_null())) if columns else table


def without_missing(text: pl.Series, codes: list[str]) -> pl.Series:
    """The cells with null in place of these codes, in any spelling."""
    if not codes:
        return text
    # Under decimal commas, -1.000 is not -1. A column of numbers is checked again once it is read.
    unsure = text.str.contains(r"^[+-]?[1-9][0-9]{0,2}\.[0-9]{3}$") & ~text.is_in(codes)
    return text.set(holds_code(text, codes) & ~unsure.fill_null(False), None)


def _formula(table: str, column: str, sql: str) -> pl.Expr:
    try:
        return pl.sql_expr(sql)
    except pl.exceptions.PolarsError as error:
        raise _formula_error(table, column, error) from None


def _derive(name: str, table: pl.LazyFrame, column: str, formula: pl.Expr) -> pl.LazyFrame:
    inputs = {root: pl.col(cell(root)) for root in formula.meta.root_names()}
    try:
        derived = table.select(pl.col("row").alias(cell(column)), **inputs).with_columns(formula.alias(cell(column)))
        values = spool(derived.select(cell(column)))
        values.cast(pl.String).head(1).collect()
    except pl.exceptions.PolarsError as error:
        raise _formula_error(name, column, error) from None
    return pl.concat([table, values], how="horizontal")


def _formula_error(table: str, column: str, error: Exception) -> UserError:
    return UserError(
        f"tables.{table}.derive.{column}: {str(error).splitlines()[0].rstrip('.')}. "
        "Expected an SQL expression. Columns are text, so write CAST(amount AS DOUBLE) for a number."
    )
