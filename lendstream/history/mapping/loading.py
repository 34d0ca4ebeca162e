"""Copies the columns that a mapping uses to disk, as text, where they can be read again cheaply."""

from collections.abc import Callable, Collection, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import lru_cache
from pathlib import Path

import polars as pl

from lendstream._util.progress import progress
from lendstream.errors import UserError
from lendstream.events.values import NO_ID
from lendstream.expressions import ExpressionError, is_per_row, parse
from lendstream.history.columns import holds_code, is_word
from lendstream.history.mapping.delimited import separator_of
from lendstream.history.mapping.files import Batch, find_files, open_file
from lendstream.history.mapping.formats import READERS
from lendstream.history.mapping.messages import CHANGE_COLUMNS
from lendstream.history.mapping.numbers import PLAIN, as_plain_number
from lendstream.history.mapping.schema import Join, Mapping, TableSettings
from lendstream.history.mapping.unknown_cells import UNKNOWN, has_unknown
from lendstream.history.spool import height, spool

# A column that every table has: the count of its rows so far.
ROW_NUMBER = "#row"


def cell(column: str) -> str:
    """The name under which a column's cells are kept. The prefix keeps Polars from reading it as a pattern."""
    return f"cell:{column}"


class RowsError(UserError):
    """Some of a table's rows cannot be read. The text is about the first, and `problems` has each by its number."""

    def __init__(self, text: str, problems: Callable[[], dict[int, str]]) -> None:
        super().__init__(text)
        self.problems = problems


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
    # The rows that `skip` left out.
    skipped_rows: int
    # The tables that are joined onto this one, and how many of this one's rows found a match in each.
    joined: dict[str, "Table"]
    matches: dict[str, int]

    def settings_for(self, column: str) -> TableSettings:
        """The settings of the table that the column comes from."""
        owner, _ = self._origin(column)
        return owner.settings

    def decimal_for(self, column: str) -> str | None:
        """The column's decimal mark, if it is known without a look at the numbers."""
        owner, name = self._origin(column)
        if name in owner.computed:
            return "."
        # A message has no other rows to tell the mark by.
        return owner.settings.decimal or (PLAIN if owner.settings.origin else None)

    def missing_codes(self, column: str, own: Sequence[str]) -> list[str]:
        """The codes for no value in a column: its own, and the table's unless the column is derived."""
        owner, name = self._origin(column)
        return [*own, *(() if name in owner.settings.derive else owner.settings.missing)]

    def error(self, rows: pl.DataFrame, columns: Collection[str], problem: str | Callable[[int], str]) -> RowsError:
        """An error that gives the file, row and columns of the first of these rows. `problem` may take their index."""
        named = "column " + " and ".join(f'"{column}"' for column in columns) if columns else ""

        def said(index: int) -> str:
            return problem if isinstance(problem, str) else problem(index)

        place = f"{self.paths[rows['file'][0]]} row {rows['row'][0]}" if self.paths else ""
        return RowsError(
            f"{', '.join(filter(None, (place, named)))}: {said(0)}",
            lambda: {row: f"{named or 'the mapping'}: {said(index)}" for index, row in enumerate(rows["row"])},
        )

    def _origin(self, column: str) -> tuple["Table", str]:
        other, _, name = column.partition(".")
        return (self.joined[other], name) if other in self.joined and name else (self, column)


def load_table(mapping: Mapping, name: str, folder: Path, columns: Collection[str]) -> Table:
    """Reads these columns of a table. "bureau.score" is the column `score` of the table `bureau`, if that is joined."""
    settings = mapping.settings_of(name)
    formulas = read_formulas(name, settings)
    needed = needed_columns(settings, formulas, columns)
    foreign = {other: [column for column in needed if column.startswith(f"{other}.")] for other in settings.join}
    table = _read_files(name, settings, folder, [c for c in needed if not any(c in each for each in foreign.values())])
    for other, join in settings.join.items():
        if derived := formulas.keys() & join.on:
            raise UserError(f"tables.{name}.join.{other}: {derived.pop()!r} is derived. Derive the key in {other}.")
        names = [column.removeprefix(f"{other}.") for column in foreign[other]]
        table = _join(table, load_table(mapping, other, folder, [*(join.to or join.on), *names]), join, names)
    for column, formula in formulas.items():
        table = _derive(table, column, formula)
    return table


def message_table(name: str, settings: TableSettings, formulas: dict[str, pl.Expr], columns: list[str]) -> Table:
    """A live table, as yet with no rows. Raises for a formula that could fit no message."""
    rows = pl.LazyFrame(schema={"row": pl.Int64, **{cell(column): pl.String for column in columns}})
    table = Table(name, settings, [], rows, 0, 0, False, True, frozenset(), 0, {}, {})
    for column, formula in formulas.items():
        table = _derive(table, column, formula, lambda values: values.collect().lazy())
    return table


def message_cells(table: Table, formulas: dict[str, pl.Expr], batch: Batch) -> pl.DataFrame:
    """The cells of some of a live table's messages. Where a formula fails, its cell is unknown."""
    rows = tidy(batch, table.settings)
    for column, formula in formulas.items():
        rows = rows.hstack([_derived_cells(table, rows, column, formula).alias(cell(column))])
    return rows


def _derived_cells(table: Table, rows: pl.DataFrame, column: str, formula: pl.Expr) -> pl.Series:
    roots = {root: rows[cell(root)] for root in formula.meta.root_names()}
    try:
        if table.settings.strip or any(map(has_unknown, roots.values())):
            return _evaluate(table, rows.lazy(), column, formula).select(_known(column)).collect().to_series()
        inputs = pl.DataFrame(roots or rows["row"])
        return inputs.with_columns(formula.alias(cell(column)))[cell(column)].cast(pl.String)
    except pl.exceptions.PolarsError as error:
        # A formula does not say on which row it failed.
        if half := len(rows) // 2:
            return pl.concat(_derived_cells(table, part, column, formula) for part in (rows[:half], rows[half:]))
        cause = f"that tables.{table.name}.derive.{column} failed: {str(error).splitlines()[0].rstrip('.')}"
        return pl.Series([UNKNOWN + cause] * len(rows), dtype=pl.String)


def read_formulas(name: str, settings: TableSettings) -> dict[str, pl.Expr]:
    formulas = {column: _formula(name, column, sql) for column, sql in settings.derive.items()}
    for index, (column, formula) in enumerate(formulas.items()):
        roots = formula.meta.root_names()
        if early := set(roots) & set(list(formulas)[index:]):
            raise UserError(
                f"tables.{name}.derive.{column} uses {early.pop()!r} before it is derived. Rename or move it."
            )
        with suppress(pl.exceptions.PolarsError):
            if settings.origin and (ROW_NUMBER in roots or not is_per_row(formula, dict.fromkeys(roots, pl.String()))):
                raise UserError(f"tables.{name}.derive.{column} reads other rows, which a live table does not have.")
    return formulas


def needed_columns(settings: TableSettings, formulas: dict[str, pl.Expr], columns: Collection[str]) -> list[str]:
    """The columns to read from the table's files or messages, so as to have these."""
    roots = (root for formula in formulas.values() for root in formula.meta.root_names())
    keys = (key for join in settings.join.values() for key in join.on)
    changes = CHANGE_COLUMNS if settings.origin else ()
    return [column for column in dict.fromkeys([*columns, *roots, *keys, *changes]) if column not in formulas]


def _read_files(name: str, settings: TableSettings, folder: Path, columns: list[str]) -> Table:
    if not (paths := find_files(folder, settings.file)):
        raise UserError(f"tables.{name} has no `file` to import. Give it one, such as a dump of its messages.")
    wanted = [column for column in columns if column != ROW_NUMBER]
    schema = {"file": pl.Int32, "row": pl.Int64, **{cell(column): pl.String for column in wanted}}
    pieces = [pl.LazyFrame(schema=schema)]
    row_count = empty_rows = skipped_rows = 0
    regional = typed = False
    with progress(f"Reading {name}", sum(path.stat().st_size for path in paths)) as advance:
        for index, path in enumerate(paths):
            with open_file(path, settings) as file:
                regional |= file.format == "csv" and separator_of(file, settings) != ","
                typed |= file.format != "csv"
                position = 0
                # Only a dump of a topic has change records. An export of the table itself has none.
                in_file = [
                    c for c in wanted if file.format == "jsonl" or not settings.origin or c not in CHANGE_COLUMNS
                ]
                for batch in READERS[file.format](file, settings, in_file):
                    rows = tidy(batch, settings)
                    pieces.append(spool(rows.select(pl.lit(index, pl.Int32).alias("file"), pl.all())))
                    row_count += len(rows)
                    empty_rows += len(batch.rows) - len(rows)
                    advance(-position + (position := file.position()))
                skipped_rows += len(file.skipped_rows)
    table = pl.concat(pieces, how="diagonal")
    if ROW_NUMBER in columns:
        table = table.with_row_index("count", 1).with_columns(pl.col("count").cast(pl.String).alias(cell(ROW_NUMBER)))
    return Table(
        name, settings, paths, table, row_count, empty_rows, regional, typed, frozenset(), skipped_rows, {}, {}
    )


def _join(table: Table, other: Table, join: Join, columns: list[str]) -> Table:
    """A row with no match gets empty cells. A key may not have two rows, since either might be the right one."""
    to = join.to or join.on
    keys = [pl.col(cell(column)) for column in to]
    keyed = other.rows.filter(~is_word(key, NO_ID) for key in keys)
    if len(second := keyed.filter(~pl.struct(keys).is_first_distinct()).head(1).collect()):
        raise other.error(
            second,
            to,
            "an earlier row has this key too. A joined table has one row for each; map others as [[activity]].",
        )
    right = [f"key{at}" for at in range(len(keys))]
    added = keyed.select(
        *map(pl.Expr.alias, keys, right),
        *(pl.col(cell(column)).alias(cell(f"{other.name}.{column}")) for column in columns),
        matched=True,
    )
    rows = spool(
        table.rows.join(added, left_on=list(map(cell, join.on)), right_on=right, how="left", maintain_order="left")
    )
    if not (matches := height(rows.filter("matched"))) and table.row_count:
        raise UserError(
            f"tables.{table.name}.join.{other.name}: no row has a match. Check that the keys are spelt alike."
        )
    return replace(
        table,
        rows=rows.drop("matched"),
        regional=table.regional or other.regional,
        typed=table.typed or other.typed,
        joined=table.joined | {other.name: other},
        matches=table.matches | {other.name: matches},
    )


def tidy(batch: Batch, settings: TableSettings) -> pl.DataFrame:
    """Trims the cells, makes missing ones null, and leaves out rows with nothing in any of them."""
    rows, columns = batch
    table = pl.DataFrame([rows.alias("row"), *(cells.alias(cell(name)) for name, cells in columns.items())])
    if filled := [name for name, cells in columns.items() if cells.count()]:
        table = table.with_columns(map(_trimmed, filled))
    if settings.missing:
        table = table.with_columns(without_missing(table[cell(name)], settings.missing) for name in filled)
    if all(table[cell(name)].has_nulls() for name in columns) and columns:
        return table.filter(pl.any_horizontal(pl.exclude("row").is_not_null()))
    return table


@lru_cache(maxsize=4096)
def _trimmed(column: str) -> pl.Expr:
    text = pl.col(cell(column)).str.strip_chars()
    return pl.when(text != "").then(text)


def without_missing(text: pl.Series, codes: list[str]) -> pl.Series:
    """The cells with null in place of these codes, in any spelling."""
    if not codes:
        return text
    # Under decimal commas, -1.000 is not -1. A column of numbers is checked again once it is read.
    unsure = text.str.contains(r"^[+-]?[1-9][0-9]{0,2}\.[0-9]{3}$") & ~text.is_in(codes)
    return text.set(holds_code(text, codes) & ~unsure.fill_null(False), None)


def _formula(table: str, column: str, sql: str) -> pl.Expr:
    try:
        return parse(sql)
    except ExpressionError as error:
        raise _formula_error(table, column, error) from None


def _evaluate(table: Table, rows: pl.LazyFrame, column: str, formula: pl.Expr) -> pl.LazyFrame:
    """The formula's values, beside the first of its inputs that is unknown."""
    cells = {root: pl.col(cell(root)) for root in formula.meta.root_names()}
    inputs: dict[str, pl.Expr] = {root: pl.when(text < UNKNOWN).then(text) for root, text in cells.items()}
    for root, text in inputs.items():
        if strip := table.settings_for(root).strip:
            inputs[root] = as_plain_number(text, table.decimal_for(root), strip)
    unknown = pl.coalesce(*(pl.when(text >= UNKNOWN).then(text) for text in cells.values()), pl.lit(None, pl.String))
    derived = rows.select(pl.col("row").alias(cell(column)), unknown.alias(UNKNOWN), **inputs)
    return derived.with_columns(formula.alias(cell(column))).select(cell(column), UNKNOWN)


def _known(column: str) -> pl.Expr:
    """What `_evaluate` gave, as a cell. What is derived from an unknown cell is unknown too."""
    return pl.coalesce(UNKNOWN, pl.col(cell(column)).cast(pl.String)).alias(cell(column))


def _derive(
    table: Table, column: str, formula: pl.Expr, compute: Callable[[pl.LazyFrame], pl.LazyFrame] = spool
) -> Table:
    try:
        values = compute(_evaluate(table, table.rows, column, formula))
        values.select(_known(column)).head(1).collect()
    except pl.exceptions.PolarsError as error:
        raise _formula_error(table.name, column, error) from None
    numeric = values.collect_schema()[cell(column)].is_numeric()
    rows = pl.concat([table.rows, values.select(_known(column))], how="horizontal")
    return replace(table, rows=rows, computed=table.computed | {column} if numeric else table.computed)


def _formula_error(table: str, column: str, error: Exception) -> UserError:
    return UserError(
        f"tables.{table}.derive.{column}: {str(error).splitlines()[0].rstrip('.')}. "
        "Expected an SQL expression. Columns are text, so write CAST(amount AS DOUBLE) for a number."
    )
