"""Changes a recorded history's files and its Kafka positions together, so that a kill at any moment repeats nothing.

New files are written as drafts. Replacing the journal, which names them, is the commit; moving them in can be redone.
"""

import os
import uuid
from collections.abc import Iterable, Mapping
from pathlib import Path

import polars as pl
from pydantic import BaseModel, ValidationError

from lendstream.errors import UserError, check_format, describe_invalid
from lendstream.events.values import Codes
from lendstream.history.folder import READERS_LOCK
from lendstream.history.writer import write_manifest
from lendstream.times import DAY_MS

FORMAT = 2
OWN_FOLDER = READERS_LOCK.parent
JOURNAL = OWN_FOLDER / "journal.json"
# The longest that 25 months can be.
DEFAULT_HOLD_MS = 762 * DAY_MS


class Entry(BaseModel):
    """What the journal holds. Format 1 lacks the fields on deployments, and so reads the control topic anew."""

    format: int = FORMAT
    topic_ids: dict[str, str] = {}
    # The next offset to record, by topic and partition.
    positions: dict[str, dict[int, int]] = {}
    parts_written: int = 0
    latest_event_ms: int | None = None
    complete_until_ms: int | None = None
    hold_ms: int = DEFAULT_HOLD_MS
    # People whose erasure was recorded, but whose rows are still in the files.
    pending_erasures: set[str] = set()
    tidied_on: str = ""
    # Versions that a recorded deployment names, and that have not been fetched yet.
    pending_bundles: set[str] = set()
    # The latest deployment's missing codes, for the manifest.
    missing: Codes = {}
    # Paths within the history: each part with its draft, or with None if it is to go.
    changes: dict[str, str | None] = {}


def read_entry(folder: Path) -> Entry:
    path = folder / JOURNAL
    if not path.exists():
        raise UserError(f"{folder} is not a history that `lendstream record` wrote. Name the recorder's --out.")
    try:
        entry = Entry.model_validate_json(path.read_bytes())
    except ValidationError as error:
        raise UserError(f"{path} cannot be read ({describe_invalid(error)}). Restore it from a copy.") from None
    check_format(path, entry.format, FORMAT)
    return entry


class Journal:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.entry = read_entry(folder) if (folder / JOURNAL).exists() else Entry()
        self.entry.format = FORMAT
        self._apply()
        for abandoned in (folder / OWN_FOLDER).glob("*.draft"):
            abandoned.unlink()

    def commit(self, parts: Mapping[Path, pl.LazyFrame | bytes | None]) -> None:
        """Stores `entry`, and writes, replaces or (for None) removes those files."""
        self.entry.changes = {
            path.relative_to(self.folder).as_posix(): None if table is None else self._draft(table)
            for path, table in parts.items()
        }
        draft = self.folder / OWN_FOLDER / "journal.draft"
        draft.write_text(self.entry.model_dump_json(), encoding="utf-8")
        _sync([draft])
        draft.replace(self.folder / JOURNAL)
        _sync([draft.parent])
        self._apply()

    def _draft(self, table: pl.LazyFrame | bytes) -> str:
        path = OWN_FOLDER / f"{uuid.uuid4().hex}.draft"
        if isinstance(table, bytes):
            (self.folder / path).write_bytes(table)
        else:
            table.sink_parquet(self.folder / path, compression_level=1, row_group_size=100_000)
        _sync([self.folder / path])
        return path.as_posix()

    def _apply(self) -> None:
        folders = set()
        for name, draft in self.entry.changes.items():
            part = self.folder / name
            part.parent.mkdir(parents=True, exist_ok=True)
            folders |= {part.parent, part.parent.parent, self.folder}
            if draft is None:
                part.unlink(missing_ok=True)
            elif (self.folder / draft).exists():
                (self.folder / draft).replace(part)
        _sync(folders)
        write_manifest(self.folder, self.entry.complete_until_ms, missing=self.entry.missing)


def _sync(paths: Iterable[Path]) -> None:
    for path in paths:
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
