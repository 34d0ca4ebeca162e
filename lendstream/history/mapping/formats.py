"""Reads each file format as batches of text cells, so that one set of rules reads the values of all."""

import io
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import contextmanager
from itertools import islice
from typing import Any
from xml.etree import ElementTree

import msgspec
import polars as pl
import pyarrow as pa
from pyarrow import parquet
from python_calamine import CalamineError, CalamineWorkbook

from lendstream.errors import UserError
from lendstream.history.columns import struct_fields
from lendstream.history.mapping.delimited import read_delimited
from lendstream.history.mapping.files import Batch, File, find_header, locate, plain_name, without_skipped
from lendstream.history.mapping.messages import CHANGE_COLUMNS, Message, MessageReader, as_columns, cell_text, flatten
from lendstream.history.mapping.schema import Format, TableSettings

# None wants every column.
Wanted = Collection[str] | None
_BATCH_ROWS = 50_000
_split_array = msgspec.json.Decoder(list[msgspec.Raw]).decode


@contextmanager
def _workbook(file: File) -> Iterator[CalamineWorkbook]:
    try:
        file.stream.seek(0)
        yield CalamineWorkbook.from_filelike(file.stream)
    except CalamineError as error:
        raise UserError(f"{file.path} cannot be read as a workbook: {error}. Save it again as .xlsx.") from None


def _sheet_rows(book: CalamineWorkbook, sheet: str, count: int | None = None) -> list[list[Any]]:
    return book.get_sheet_by_name(sheet, load_merged_cells=False).to_python(skip_empty_area=False, nrows=count)


def filled_sheets(file: File) -> list[str]:
    with _workbook(file) as book:
        return [name for name in book.sheet_names if _sheet_rows(book, name, 1)]


def _head(book: CalamineWorkbook, sheet: str, settings: TableSettings) -> list[list[str]]:
    rows = _sheet_rows(book, sheet, 50 + (settings.header_row or 0))
    return [[cell_text(cell) or "" for cell in row] for row in rows] or [[]]


def _read_workbook(file: File, settings: TableSettings, wanted: Wanted) -> Iterator[Batch]:
    with _workbook(file) as book:
        sheets = [name for name in book.sheet_names if settings.sheet in (None, name)]
        heads = {name: _head(book, name, settings) for name in sheets}
        if len(sheets) > 1:
            # Notes beside the data do no harm, but a choice between two tables is the user's.
            names = set(map(plain_name, wanted or ()))
            filled = [name for name in sheets if heads[name] != [[]]]
            sheets = [
                name for name in filled if any(names <= set(map(plain_name, row)) for row in heads[name])
            ] or filled
        if len(sheets) != 1:
            raise UserError(
                f"{file.path} has the sheets {', '.join(book.sheet_names)}. Set `sheet` to the one to read."
            )
        head, cells = heads[sheets[0]], _sheet_rows(book, sheets[0])
    first = find_header(file.path, head, wanted) if settings.header_row is None else settings.header_row
    header = [""] * len(head[0]) if first == 0 else head[first - 1] if first <= len(head) else []
    positions = locate(file.path, header, wanted, ", or set `header_row`")

    def column(at: int) -> pl.Series:
        return pl.Series([cell_text(row[at]) for row in cells[first:]], dtype=pl.String)

    if len(cells) > first:
        rows = pl.int_range(first + 1, len(cells) + 1, eager=True)
        batch = Batch(rows, {name: column(at) for name, at in positions.items()})
        yield without_skipped(file, batch, column(0), settings.skip)


def _read_parquet(file: File, settings: TableSettings, wanted: Wanted) -> Iterator[Batch]:
    def flat(table: pl.DataFrame) -> dict[str, pl.Series]:
        columns: dict[str, pl.Series] = {}
        for column in table:
            if fields := struct_fields("struct", column.dtype):
                nested = column.to_frame("struct")
                columns |= {f"{column.name}.{name}": nested.select(value).to_series() for name, value, _ in fields}
            elif not column.dtype.is_nested():
                columns[column.name] = column
        return columns

    def as_text(column: pl.Series) -> pl.Series:
        text = (column.dt.total_seconds(fractional=True) if column.dtype == pl.Duration else column).cast(pl.String)
        # Ids and codes become floats in pandas as soon as one is missing.
        return text.str.strip_suffix(".0").replace("NaN", None) if column.dtype.is_float() else text

    try:
        source = parquet.ParquetFile(file.stream, pre_buffer=False, buffer_size=1 << 20)
        positions = locate(file.path, list(flat(pl.DataFrame(source.schema_arrow.empty_table()))), wanted)
        done = 0
        for batch in source.iter_batches(_BATCH_ROWS):
            columns = list(flat(pl.DataFrame(batch)).values())
            rows = pl.int_range(done + 1, (done := done + batch.num_rows) + 1, eager=True)
            yield Batch(rows, {name: as_text(columns[at]) for name, at in positions.items()})
    except (pa.ArrowException, OSError, pl.exceptions.PolarsError) as error:
        raise UserError(f"{file.path} cannot be read as Parquet: {error}. Write it again.") from None


def _from_records(file: File, records: Iterable[tuple[int, Message]], wanted: Wanted) -> Iterator[Batch]:
    """Makes columns of records, any of which may lack a key."""
    seen: dict[str, None] = dict.fromkeys(name for name in wanted or () if name in CHANGE_COLUMNS)
    records, is_empty = iter(records), True
    while batch := list(islice(records, _BATCH_ROWS)):
        seen |= dict.fromkeys(key for _, record in batch for key in record)
        is_empty = False
        yield Batch(pl.Series([number for number, _ in batch]), as_columns([record for _, record in batch], wanted))
    if seen and not is_empty:
        locate(file.path, list(seen), wanted)


def _read_json(file: File, settings: TableSettings, wanted: Wanted) -> Iterator[Batch]:
    """Reads an object on each line, or one array of objects, which is held in memory whole."""
    decode = msgspec.json.Decoder(dict[str, Any]).decode
    messages = MessageReader(settings, wanted or ())

    def row(text: Any) -> Message | None:
        return messages.row(msgspec.json.decode(text)) if settings.origin else flatten(decode(text))

    def records() -> Iterator[tuple[int, Message | None]]:
        started = False
        for number, line in enumerate(lines, 1):
            try:
                line = line.strip("\ufeff \t\n")
                if line.startswith("[") and not started:
                    yield from enumerate(map(row, _split_array(line + lines.read())), 1)
                elif line:
                    started = True
                    yield number, row(line)
            except UnicodeError:
                raise
            except (ValueError, RecursionError) as error:
                raise UserError(
                    f"{file.path} row {number:,}: expected one JSON object on each line, or an array of them; {error}."
                ) from None

    lines = io.TextIOWrapper(file.stream, settings.encoding)
    yield from _from_records(file, ((number, found) for number, found in records() if found is not None), wanted)
    lines.detach()


def _read_xes(file: File, settings: TableSettings, wanted: Wanted) -> Iterator[Batch]:
    def attributes(element: ElementTree.Element, prefix: str = "") -> dict[str, Any]:
        return {prefix + child.attrib["key"]: child.get("value") for child in element if "key" in child.attrib}

    def events() -> Iterator[dict[str, Any]]:
        try:
            for _, element in ElementTree.iterparse(file.stream):
                if element.tag.rpartition("}")[2] == "trace":
                    case = attributes(element, "case:")
                    yield from (case | attributes(event) for event in element.iterfind("{*}event"))
                    element.clear()
        except ElementTree.ParseError as error:
            raise UserError(f"{file.path} is not valid XML: {error}. Export the log again.") from None

    return _from_records(file, enumerate(events(), 1), wanted)


READERS: dict[Format, Callable[[File, TableSettings, Wanted], Iterator[Batch]]] = {
    "csv": read_delimited,
    "xlsx": _read_workbook,
    "parquet": _read_parquet,
    "jsonl": _read_json,
    "xes": _read_xes,
}
