"""Reads CSV and its kin as text."""

import csv
import io
from collections.abc import Collection, Iterator
from itertools import islice

import clevercsv
import polars as pl
import pyarrow as pa
from pyarrow import csv as arrow_csv

from lendstream.errors import UserError
from lendstream.history.importing.files import File
from lendstream.history.importing.headers import header_index, locate
from lendstream.history.importing.mapping import TableSettings

_HEAD_ROWS = 50
_BLOCK_BYTES = 4 << 20
_SEPARATORS = (",", ";", "\t", "|")
_QUOTING = "A cell that holds the separator or a line break needs quotes around it, and a quote in it is doubled."


def read_delimited(
    file: File, settings: TableSettings, wanted: Collection[str] | None
) -> Iterator[tuple[pl.Series, dict[str, pl.Series]]]:
    lines = _head(file, settings)
    separator = separator_of(file, settings)
    reader = csv.reader(lines, delimiter=separator)
    try:
        head = [(row, reader.line_num) for row in reader]
    except csv.Error as error:
        raise UserError(f"{file.path} row {reader.line_num}: {error}. Is it text? Set `format` otherwise.") from None
    index = (
        settings.header_row - 1 if settings.header_row else header_index([row for row, _ in head] or [[]], wanted or ())
    )
    if index >= len(head) or not any(head[index][0]):
        raise UserError(f"{file.path} has no header in row {index + 1}. Expected a row of column names.")
    header, header_lines = head[index]
    positions = locate(file.path, header, wanted, ", or set `separator` or `header_row`")
    if len(lines) == header_lines:
        return
    blank_rows: list[int] = []
    ragged: list[arrow_csv.InvalidRow] = []

    def on_ragged(row: arrow_csv.InvalidRow) -> str:
        if row.text.strip(f"{separator} \t\r\n\x1a"):
            ragged.append(row)
            return "error"
        blank_rows.append(row.number)
        return "skip"

    names = [str(at) for at in range(len(header))]
    last_row, last_cell = index + 1, ""
    try:
        for batch in arrow_csv.open_csv(
            file.stream,
            arrow_csv.ReadOptions(
                use_threads=False,
                block_size=_BLOCK_BYTES,
                skip_rows=header_lines,
                column_names=names,
                encoding=settings.encoding,
            ),
            arrow_csv.ParseOptions(
                delimiter=separator, newlines_in_values=True, ignore_empty_lines=False, invalid_row_handler=on_ragged
            ),
            arrow_csv.ConvertOptions(column_types=dict.fromkeys(names, pa.string())),
        ):
            if batch.num_rows:
                rows = pl.int_range(last_row + 1, last_row + 1 + batch.num_rows + len(blank_rows), eager=True)
                rows = rows.filter(~rows.is_in(blank_rows))[: batch.num_rows]
                last_row, last_cell = rows[-1], batch[-1][-1].as_py()
                yield rows, {name: pl.Series(batch[at]) for name, at in positions.items()}
    except pa.ArrowInvalid as error:
        if ragged:
            raise UserError(
                f"{file.path} row {ragged[0].number}: expected {len(header)} cells like the header, found "
                f"{ragged[0].actual_columns} in {ragged[0].text[:100]!r}. Mend or remove the row. {_QUOTING}"
            ) from None
        if "UTF8" in str(error):
            raise UnicodeError from None
        raise UserError(
            f"{file.path} after row {last_row:,}: a quote is not closed, or a row is over 4 MB. {_QUOTING}"
        ) from None
    # Arrow lets a quote that is never closed swallow the rest of the file.
    if last_cell.endswith(("\n", "\r")) or ("\n" in last_cell and last_cell.count(separator) >= len(header) - 1):
        raise UserError(f"{file.path} row {last_row:,}: a quote is not closed. {_QUOTING}")


def separator_of(file: File, settings: TableSettings) -> str:
    if settings.separator:
        return settings.separator
    sample = "".join(line[:2000].rstrip("\r\n") + "\n" for line in _head(file, settings))
    dialect = clevercsv.Detector().detect(sample.replace("\0", ""), delimiters=_SEPARATORS) if sample.strip() else None
    return dialect.delimiter if dialect and dialect.delimiter in _SEPARATORS else ","


def _head(file: File, settings: TableSettings) -> list[str]:
    text = io.TextIOWrapper(file.stream, settings.encoding, newline="")
    lines = list(islice(iter(lambda: text.readline(_BLOCK_BYTES), ""), _HEAD_ROWS + (settings.header_row or 0)))
    text.detach().seek(0)
    return [lines[0].removeprefix("\ufeff"), *lines[1:]] if lines else []
