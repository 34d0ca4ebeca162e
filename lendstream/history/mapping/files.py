"""Finds a table's files, opens them whether compressed or not, and finds the mapped columns in their headers."""

import glob
import gzip
import re
import unicodedata
import zipfile
import zlib
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import IO, cast, get_args

from lendstream.errors import UserError
from lendstream.history.mapping.schema import Format, TableSettings

_FORMATS: dict[str, Format] = {
    **dict.fromkeys((".csv", ".tsv", ".tab", ".txt", ".asc", ".psv"), "csv"),
    **dict.fromkeys((".xlsx", ".xlsm", ".xls", ".ods"), "xlsx"),
    **dict.fromkeys((".jsonl", ".ndjson", ".json"), "jsonl"),
    **dict.fromkeys((".parquet", ".pq"), "parquet"),
    ".xes": "xes",
}


@dataclass(frozen=True)
class File:
    path: Path
    format: Format
    stream: IO[bytes]
    # How many of the bytes on disk have been read.
    position: Callable[[], int]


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


def plain_name(name: str) -> str:
    """The form in which column names are compared: without letter case, spaces, hyphens and underscores."""
    return re.sub(r"[\s_\-\ufeff]+", "", unicodedata.normalize("NFKC", name)).casefold()


def header_index(rows: Sequence[Sequence[str]], wanted: Collection[str]) -> int:
    """The first row that names the most of the wanted columns, which passes over any title."""
    names = set(map(plain_name, wanted))
    filled = [sum(bool(cell.strip()) for cell in row) for row in rows]
    return max(
        range(len(rows)), key=lambda at: (len(names & set(map(plain_name, rows[at]))), filled[at] > max(filled) / 2)
    )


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
