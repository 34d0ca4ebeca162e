"""Finds a table's files, opens them whether compressed or not, and finds the mapped columns in their headers."""

import glob
import gzip
import re
import unicodedata
import zipfile
import zlib
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import lru_cache
from pathlib import Path
from typing import IO, NamedTuple, cast, get_args

import polars as pl

from lendstream.errors import UserError
from lendstream.history.mapping.schema import Format, TableSettings

_FORMATS: dict[str, Format] = {
    **dict.fromkeys((".csv", ".tsv", ".tab", ".txt", ".asc", ".psv"), "csv"),
    **dict.fromkeys((".xlsx", ".xlsm", ".xls", ".ods"), "xlsx"),
    **dict.fromkeys((".jsonl", ".ndjson", ".json"), "jsonl"),
    **dict.fromkeys((".parquet", ".pq"), "parquet"),
    ".xes": "xes",
}
# A cell that holds a number, a date or a time, and so is unlikely to be a column's name.
_VALUE = re.compile(r"[-+$€£( ]*[0-9][-+0-9 .,:/TZ%)]*")


class NoHeaderError(UserError):
    """A file's first row seems to be data."""


class Batch(NamedTuple):
    """Some rows of a file: their numbers in it, and the text of each wanted column."""

    rows: pl.Series
    columns: dict[str, pl.Series]


@dataclass(frozen=True)
class File:
    path: Path
    format: Format
    stream: IO[bytes]
    # How many of the bytes on disk have been read.
    position: Callable[[], int]
    # The readers note here the rows that `skip` leaves out.
    skipped_rows: list[int] = field(default_factory=list)


def find_files(folder: Path, patterns: list[str]) -> list[Path]:
    paths: list[Path] = []
    for pattern in patterns:
        found = [pattern] if (folder / pattern).is_file() else sorted(glob.glob(pattern, root_dir=folder))
        if not (files := [folder / name for name in found if (folder / name).is_file()]):
            raise UserError(
                f"There is no file {folder / pattern}. A mapping's paths start from its own folder, or from --data."
            )
        paths += files
    return list(dict.fromkeys(paths))


@contextmanager
def open_file(path: Path, settings: TableSettings) -> Iterator[File]:
    try:
        with ExitStack() as stack:
            raw = stream = cast(IO[bytes], stack.enter_context(path.open("rb")))
            name = path.name
            if path.suffix.lower() == ".gz":
                name, stream = path.stem, cast(IO[bytes], stack.enter_context(gzip.open(raw)))
            elif path.suffix.lower() == ".zip":
                archive = stack.enter_context(zipfile.ZipFile(raw))
                name = _member(path, archive, settings.member)
                if archive.getinfo(name).header_offset < 0:
                    raise zipfile.BadZipFile("its start is cut off")
                stream = stack.enter_context(archive.open(name))
            if not (format := settings.format or _FORMATS.get(Path(name).suffix.lower())):
                raise UserError(
                    f"{path}: the name does not tell the format. Set `format` to one of {', '.join(get_args(Format))}."
                )
            yield File(path, format, stream, raw.tell)
    except (gzip.BadGzipFile, zipfile.BadZipFile, zlib.error, EOFError, NotImplementedError) as error:
        raise UserError(f"{path} cannot be unpacked: {error}. Copy or pack it again.") from None
    except UnicodeError:
        raise UserError(
            f"{path} is not {settings.encoding.upper()} text. Set `encoding` to what it was saved in, "
            'such as "cp1252" (Windows, western Europe) or "utf-16", or save it as UTF-8.'
        ) from None


def _member(path: Path, archive: zipfile.ZipFile, wanted: str | None) -> str:
    names = [name for name in archive.namelist() if not name.endswith(("/", ".DS_Store")) and "__MACOSX" not in name]
    if wanted not in names and (wanted is not None or len(names) != 1):
        raise UserError(f"{path} holds {', '.join(names[:20]) or 'nothing'}. Set `member` to the file to read.")
    if archive.getinfo(name := wanted or names[0]).flag_bits & 1:
        raise UserError(f"{path} is protected by a password. Unpack it first.")
    return name


@lru_cache(maxsize=4096)
def plain_name(name: str) -> str:
    """The form in which column names are compared: without letter case, spaces, hyphens and underscores."""
    return re.sub(r"[\s_\-\ufeff]+", "", unicodedata.normalize("NFKC", name)).casefold()


def find_header(path: Path, rows: Sequence[Sequence[str]], wanted: Collection[str] | None) -> int:
    """The number of the first row that names the most of the wanted columns, which passes over any title."""
    names = set(map(plain_name, wanted or ()))
    named = [len(names & set(map(plain_name, row))) for row in rows]
    filled = [sum(bool(cell.strip()) for cell in row) for row in rows]
    at = max(range(len(rows)), key=lambda at: (named[at], filled[at] > max(filled) / 2))
    # With columns chosen by position, no name bears the header out. It must then differ from the row below.
    if all(re.fullmatch("#[0-9]+", name) for name in names):
        own, *below = ({i for i, cell in enumerate(row) if _VALUE.fullmatch(cell)} for row in rows[at : at + 2])
        if own and not any(rows[at][i].strip() for each in below for i in each - own if i < len(rows[at])):
            raise NoHeaderError(
                f"{path} row {at + 1} looks like data, not like a header. Set `header_row` to 0 if the file has no "
                f"header, or to {at + 1} if this is it."
            )
    return at + 1


def without_skipped(file: File, batch: Batch, first_cells: pl.Series, starts: list[str]) -> Batch:
    """Leaves out the rows whose first cell starts with one of these texts, as a footer's does."""
    if not starts:
        return batch
    skipped = first_cells.str.contains(rf"^\s*(?:{'|'.join(map(pl.escape_regex, starts))})").fill_null(False)
    file.skipped_rows.extend(batch.rows.filter(skipped))
    return Batch(batch.rows.filter(~skipped), {name: cells.filter(~skipped) for name, cells in batch.columns.items()})


def locate(path: Path, header: Sequence[str], wanted: Collection[str] | None, hint: str = "") -> dict[str, int]:
    """The position of each wanted column, or of all. "#3" is the third, whatever its name."""
    if wanted is None:
        return {
            name.strip() if name.strip() and list(header).count(name) == 1 else f"#{at + 1}": at
            for at, name in enumerate(header)
        }
    positions = {}
    for name in wanted:
        found = (
            [at for at, cell in enumerate(header) if name in (cell.strip(), f"#{at + 1}")]
            or [at for at, cell in enumerate(header) if plain_name(cell) == plain_name(name)]
        )  # fmt: skip
        if not found:
            has = ", ".join(f'"{cell:.60}"' for cell in header[:60])
            raise UserError(f'{path} has no column "{name}"; found {has}. Correct the name in the mapping{hint}.')
        if len(found) > 1:
            raise UserError(
                f'{path} has {len(found)} columns named "{name}". Choose one by position, such as "#{found[0] + 1}".'
            )
        positions[name] = found[0]
    return positions
