"""Finds a table's files and opens them, compressed or not."""

import glob
import gzip
import zipfile
import zlib
from collections.abc import Callable, Iterator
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
