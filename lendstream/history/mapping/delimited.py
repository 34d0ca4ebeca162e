"""Reads CSV and its kin as text."""

import csv
import io
import threading
import weakref
from collections import deque
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import contextmanager
from itertools import islice
from typing import IO, NamedTuple

import clevercsv
import polars as pl
import pyarrow as pa
from pyarrow import csv as arrow_csv

from lendstream.errors import UserError
from lendstream.history.mapping.files import Batch, File, find_header, locate, without_skipped
from lendstream.history.mapping.schema import TableSettings

_HEAD_ROWS = 50
_BLOCK_BYTES = 4 << 20
_RELEASE_SECONDS = 2
_SEPARATORS = (",", ";", "\t", "|")
_QUOTING = "A cell that holds the separator or a line break needs quotes around it, and a quote in it is doubled."
_UNCLOSED = f"a quote is not closed where its cell ends, or a row is over 4 MB. {_QUOTING}"


class _Row(NamedTuple):
    cells: list[str]
    last_line: int


def read_delimited(file: File, settings: TableSettings, wanted: Collection[str] | None) -> Iterator[Batch]:
    lines, separator = _head(file, settings), separator_of(file, settings)
    head = list(_parse(file, lines, separator, strict=False)) or [_Row([], 0)]
    header_row = settings.header_row
    if header_row is None:
        header_row = find_header(file.path, [row.cells for row in head], wanted)
    if header_row == 0:
        header = _Row([""] * max(len(row.cells) for row in head), 0)
    elif header_row > len(head) or not any((header := head[header_row - 1]).cells):
        raise UserError(f"{file.path} has no header in row {header_row}. Expected a row of column names.")
    positions = locate(file.path, header.cells, wanted, ", or set `separator` or `header_row`")
    if len(lines) == header.last_line:
        return
    last_row, passed_over, has_line_breaks = header_row, list[int](), False
    for table in _tables(file, settings, separator, header, passed_over):
        rows = pl.int_range(last_row + 1, last_row + 1 + len(table) + len(passed_over), eager=True)
        rows = rows.filter(~rows.is_in(passed_over))[: len(table)]
        last_row = rows[-1]
        has_line_breaks |= any(column.str.contains("[\r\n]").any() for column in table)
        batch = Batch(rows, {name: table.to_series(at) for name, at in positions.items()})
        yield without_skipped(file, batch, table.to_series(0), settings.skip)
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


def _parse(file: File, lines: Iterable[str], separator: str, *, strict: bool) -> Iterator[_Row]:
    csv.field_size_limit(_BLOCK_BYTES)
    reader, row = csv.reader(lines, delimiter=separator, strict=strict), 1
    try:
        for cells in reader:
            yield _Row(cells, reader.line_num)
            row += 1
    except csv.Error:
        raise UserError(f"{file.path} row {row:,}: {_UNCLOSED}") from None


class _ArrowSource:
    """Both the stream and the handler of ragged rows that Arrow is given, so that one object shows when it is done."""

    closed = False

    def __init__(self, stream: IO[bytes], on_ragged: Callable[[arrow_csv.InvalidRow], str]) -> None:
        self.read, self._on_ragged = stream.read, on_ragged

    def __call__(self, row: arrow_csv.InvalidRow) -> str:
        return self._on_ragged(row)

    def close(self) -> None:
        """The file's owner closes it."""


def _as_utf8(source: _ArrowSource, encoding: str) -> pa.NativeFile:
    """The buffering copies each block into Arrow's own memory, so that Arrow holds no Python object but `source`."""
    return pa.BufferedInputStream(pa.transcoding_input_stream(pa.PythonFile(source, "r"), encoding, "utf-8"), 1 << 16)


def _tables(
    file: File, settings: TableSettings, separator: str, header: _Row, passed_over: list[int]
) -> Iterator[pl.DataFrame]:
    """The rows below the header. Those of another width that are blank or skipped are noted in `passed_over`."""
    ragged: list[arrow_csv.InvalidRow] = []

    def on_ragged(row: arrow_csv.InvalidRow) -> str:
        if row.text.lstrip('" ').startswith(tuple(settings.skip)):
            file.skipped_rows.append(row.number)
        elif row.text.strip(f"{separator} \t\r\n\x1a"):
            ragged.append(row)
            return "error"
        passed_over.append(row.number)
        return "skip"

    released, failure = threading.Event(), None
    source = _ArrowSource(file.stream, on_ragged)
    weakref.finalize(source, released.set)
    names = [str(at) for at in range(len(header.cells))]
    reading = arrow_csv.ReadOptions(
        use_threads=False, block_size=_BLOCK_BYTES, skip_rows=header.last_line, column_names=names
    )
    parsing = arrow_csv.ParseOptions(
        delimiter=separator, newlines_in_values=True, ignore_empty_lines=False, invalid_row_handler=source
    )
    as_text = arrow_csv.ConvertOptions(column_types=dict.fromkeys(names, pa.string()))
    try:
        yield from map(
            pl.DataFrame,
            filter(len, arrow_csv.open_csv(_as_utf8(source, settings.encoding), reading, parsing, as_text)),
        )
    except pa.ArrowInvalid as error:
        failure = str(error)
    finally:
        # Arrow reads ahead in a thread of its own, which aborts the process if it still calls Python at exit.
        del source, parsing
        released.wait(_RELEASE_SECONDS)
    if ragged:
        raise UserError(
            f"{file.path} row {ragged[0].number}: expected {len(names)} cells like the header, found "
            f"{ragged[0].actual_columns} in {ragged[0].text[:100]!r}. Mend or remove the row, or if it is a footer, "
            f"put its first words in `skip`. {_QUOTING}"
        )
    if failure is not None:
        raise UnicodeError if "UTF8" in failure else UserError(f"{file.path}: {_UNCLOSED}")
