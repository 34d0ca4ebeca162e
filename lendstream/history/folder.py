"""The files of a history's folder."""

import codecs
import fcntl
import weakref
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

import polars as pl
from pydantic import AwareDatetime, Field, StrictBool, StrictInt, field_validator

from lendstream.config import read_toml
from lendstream.config.section import Section
from lendstream.errors import UserError
from lendstream.events import topics
from lendstream.events.values import Codes
from lendstream.history.spool import height, scan_parquet
from lendstream.times import to_datetime

FORMAT = 2
MANIFEST = "history.toml"
# Readers share this lock. The recorder takes it alone to rewrite parts, which would shift rows under them.
READERS_LOCK = Path(".recorder", "readers.lock")
_SUFFIXES = (".parquet", ".jsonl")


class Manifest(Section):
    """What `history.toml` says about a history. Format 1 has only `complete_until`."""

    format: StrictInt = FORMAT
    complete_until: AwareDatetime | None = None
    # Nothing happened before the first event, so a window that reaches further back lacks nothing.
    whole_from_start: StrictBool = False
    missing: Codes = Field(default_factory=dict)

    @field_validator("missing")
    @classmethod
    def _check_topics(cls, codes: Codes) -> Codes:
        if unknown := codes.keys() - topics.INPUT_TOPICS:
            raise ValueError(f"expected one of {', '.join(topics.INPUT_TOPICS)}; found {min(unknown)!r}")
        return codes

    @field_validator("format")
    @classmethod
    def _refuse_newer(cls, version: int) -> int:
        if version > FORMAT:
            raise ValueError(f"this Lendstream reads histories up to format {FORMAT}, found {version}. Upgrade it.")
        return version

    @field_validator("complete_until", mode="before")
    @classmethod
    def _read_epoch_ms(cls, value: object) -> object:
        return to_datetime(value) if isinstance(value, int) and abs(value) < 10**13 else value


def read_manifest(folder: Path) -> Manifest:
    """The folder's manifest, or the default if it has none. Raises if the folder is no history."""
    if not folder.is_dir():
        found = "is a file" if folder.exists() else "does not exist"
        raise UserError(f"{folder} {found}; expected a history's folder. Make one with `lendstream import`.")
    if (folder / MANIFEST).exists():
        return read_toml(folder / MANIFEST, Manifest)
    if not any(topic_files(folder, topic) for topic in (*topics.INPUT_TOPICS, *topics.OUTPUT_TOPICS)):
        raise UserError(
            f"{folder} is not a history: it has no activity, applications or outcomes as .parquet or .jsonl. "
            "Turn other files into a history with `lendstream import`."
        )
    return Manifest()


def hold_parts(folder: Path, reader: object) -> None:
    """Keeps the recorder from rewriting the folder's parts for as long as `reader` lives."""
    if (folder / READERS_LOCK).exists():
        lock = (folder / READERS_LOCK).open("rb")
        weakref.finalize(reader, lock.close)
        fcntl.flock(lock, fcntl.LOCK_SH)


def topic_files(folder: Path, topic: str) -> list[Path]:
    """The topic's own files, then its folder's parts. A part that is being written has a name starting with a dot."""
    parts = sorted(path for path in (folder / topic).rglob("[!._]*") if path.suffix in _SUFFIXES)
    finished = [path for path in parts if not any(name[0] in "._" for name in path.relative_to(folder).parts)]
    return [path for path in (*(folder / f"{topic}{suffix}" for suffix in _SUFFIXES), *finished) if path.is_file()]


def numbered_lines(path: Path) -> Iterator[tuple[int, bytes]]:
    """The lines that are not blank, numbered from 1."""
    with path.open("rb") as lines:
        if lines.peek(3).startswith(codecs.BOM_UTF8):
            lines.read(3)
        for number, line in enumerate(lines, 1):
            if line := line.strip():
                yield number, line


def parquet_groups(paths: Iterable[Path], *, in_order: bool = False) -> list[dict[Path, int]]:
    """The row counts of the Parquet files that have rows, grouped by schema: one scan of many files is far quicker.

    With `in_order`, only neighbours are grouped, so that the files keep their order.
    """
    groups: list[dict[Path, int]] = []
    open_groups: dict[str, dict[Path, int]] = {}
    for path in paths:
        if path.suffix == ".parquet" and path.stat().st_size:
            with reading(path):
                file = scan_parquet(path)
                schema, count = repr(file.collect_schema()), height(file)
            if count:
                if schema not in open_groups:
                    groups.append({})
                    open_groups = ({} if in_order else open_groups) | {schema: groups[-1]}
                open_groups[schema][path] = count
    return groups


@contextmanager
def reading(*paths: Path) -> Iterator[None]:
    try:
        yield
    except pl.exceptions.PolarsError as error:
        where = paths[0] if len(paths) == 1 else f"A file in {paths[0].parent}"
        raise UserError(f"{where} cannot be read: {str(error).splitlines()[0]}. Write the file again.") from None


def epoch_ms(path: Path, column: str, dtype: pl.DataType) -> pl.Expr:
    """A Parquet time column with its datetimes as epoch milliseconds. Other types stay as they are."""
    if not dtype.is_temporal():
        return pl.col(column)
    if not isinstance(dtype, pl.Datetime) or dtype.time_zone is None:
        raise UserError(
            f'{path}, column "{column}": expected times with a zone, or epoch milliseconds; found {dtype}. '
            "Write the column with its zone, or use `lendstream import`, whose mapping has a `time_zone` setting."
        )
    return pl.col(column).dt.epoch("ms")
