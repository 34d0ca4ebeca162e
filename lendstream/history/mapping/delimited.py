"""Reads CSV and its kin as text."""

import csv
import io
from collections import deque
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager
from itertools import islice

import clevercsv
import polars as pl
import pyarrow as pa
from pyarrow import csv as arrow_csv

from lendstream.errors import UserError
from lendstream.history.mapping.files import File, header_index, locate
from lendstream.history.mapping.schema import TableSettings

_HEAD_ROWS = 50
_BLOCK_BYTES = 4 << 20
_SEPARATORS = (",", ";", "\t", "|")
_QUOTING = "A cell that holds the separator or a line break needs quotes around it, and a quote in it is doubled."
_UNCLOSED = f"a quote is not closed where its cell ends, or a row is over 4 MB. {_QUOTING}"


def read_delimited(
    file: File, settings: TableSettings, wanted: Collection[str] | None
) -> Iterator[tuple[pl.Series, dict[str, pl.Series]]]:
    lines, separator = _head(file, settings), separator_of(file, settings)
    head = list(_parse(file, lines, separator, strict=False)) or [([], 0)]
    header_row = settings.header_row or header_index([cells for cells, _ in head], wanted or ()) + 1
    if header_row > len(head) or not any(head[header_row - 1][0]):
        raise UserError(f"{file.path} has no header in row {header_row}. Expected a row of column names.")
    header, header_lines = head[header_row - 1]
    positions = locate(file.path, header, wanted, ", or set `separator` or `header_row`")
    if len(lines) == header_lines:
        return
    last_row, blank_rows, has_line_breaks = header_row, list[int](), False
    for batch in _batches(file, settings.encoding, separator, len(header), header_lines, blank_rows):
        rows = pl.int_range(last_row + 1, last_row + 1 + len(batch) + len(blank_rows), eager=True)
        rows = rows.filter(~rows.is_in(blank_rows))[: len(batch)]
        last_row = rows[-1]
        has_line_breaks |= any(column.str.contains("[\r\n]").any() for column in batch)
        yield rows, {name: batch.to_series(at) for name, at in positions.items()}
    if has_line_breaks:
        # Arrow lets a stray quote swallow the rows after it. The slower, strict reader does not.
        with _text(file, settings) as text:
            deque(_parse(file, text, separator, strict=True), maxlen=0)


def separator_of(file: File, settings: TableSettings) -> str:
    if settings.separator:
        return settings.separator
    sample = "".join(line[:2000].rstrip("\r\n") + "\n" for line in _head(file, settings)).replace("\0", "")
    dialect = clevercsv.Detector().detect(sample, delimiters=_SEPARATORS) if sample.strip() else None
    return dialect.delimiter if dialect and dialect.delimiter in _SEPARATORS else ","


@contextmanager
def _text(file: File, settings: TableSettings) -> Iterator[io.TextIOWrapper]:
    file.stream.seek(0)
    text = io.TextIOWrapper(file.stream, "utf-8-sig" if settings.encoding == "utf-8" else settings.encoding, newline="")
    yield text
    text.detach().seek(0)


def _head(file: File, settings: TableSettings) -> list[str]:
    with _text(file, settings) as text:
        lines = list(islice(iter(lambda: text.readline(_BLOCK_BYTES), ""), _HEAD_ROWS + (settings.header_row or 0)))
    if lines and "\0" in lines[0]:
        raise UnicodeError
    return lines


def _parse(file: File, lines: Iterable[str], separator: str, *, strict: bool) -> Iterator[tuple[list[str], int]]:
    """Each row's cells, and the number of its last line."""
    csv.field_size_limit(_BLOCK_BYTES)
    reader, row = csv.reader(lines, delimiter=separator, strict=strict), 1
    try:
        for cells in reader:
            yield cells, reader.line_num
            row += 1
    except csv.Error:
        raise UserError(f"{file.path} row {row:,}: {_UNCLOSED}") from None


def _batches(
    file: File, encoding: str, separator: str, width: int, skipped_lines: int, blank_rows: list[int]
) -> Iterator[pl.DataFrame]:
    """The rows below the header. Blank ones of another width are only noted in `blank_rows`."""
    ragged: list[arrow_csv.InvalidRow] = []

    def on_ragged(row: arrow_csv.InvalidRow) -> str:
        if row.text.strip(f"{separator} \t\r\n\x1a"):
            ragged.append(row)
            return "error"
        blank_rows.append(row.number)
        return "skip"

    names = [str(at) for at in range(width)]
    reading = arrow_csv.ReadOptions(
        use_threads=False, block_size=_BLOCK_BYTES, skip_rows=skipped_lines, column_names=names, encoding=encoding
    )
    parsing = arrow_csv.ParseOptions(
        delimiter=separator, newlines_in_values=True, ignore_empty_lines=False, invalid_row_handler=on_ragged
    )
    as_text = arrow_csv.ConvertOptions(column_types=dict.fromkeys(names, pa.string()))
    try:
        yield from (
            pl.DataFrame(batch) for batch in arrow_csv.open_csv(file.stream, reading, parsing, as_text) if len(batch)
        )
    except pa.ArrowInvalid as error:
        if ragged:
            raise UserError(
                f"{file.path} row {ragged[0].number}: expected {width} cells like the header, found "
                f"{ragged[0].actual_columns} in {ragged[0].text[:100]!r}. Mend or remove the row. {_QUOTING}"
            ) from None
        if "UTF8" in str(error):
            raise UnicodeError from None
        raise UserError(f"{file.path}: {_UNCLOSED}") from None
