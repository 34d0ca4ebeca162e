"""The worker's own folder: one process at a time, and only for the topics that filled it."""

import hashlib
import socket
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import msgspec

from lendstream._util.atomic_write import atomic_write
from lendstream._util.dirlock import lock_folder
from lendstream.errors import UserError, check_format
from lendstream.streams.topics import TopicLayout

FORMAT = 2
_IDENTITY = "worker.json"


class _Format(msgspec.Struct):
    format: int


class _Identity(_Format):
    cluster_id: str
    prefix: str
    changelog_id: str
    worker_id: str
    member_id: str | None = None
    started_with: dict[str, str] = msgspec.field(default_factory=dict)


class StateFolder:
    def __init__(self, path: Path, expected: _Identity) -> None:
        self.path = path
        self._file = path / _IDENTITY
        self._identity = self._read() if self._file.exists() else expected
        self._check_origin(expected)
        self._identity.format = FORMAT
        self._save()

    def transactional_id(self, group: str) -> str:
        """A restart keeps it, and so aborts its own open transaction at once. A copy of the folder gets another."""
        place = f"{self._identity.worker_id} {socket.gethostname()} {self.path}".encode(errors="surrogateescape")
        return f"{group}.{hashlib.sha256(place).hexdigest()[:16]}"

    @property
    def last_member_id(self) -> str | None:
        return self._identity.member_id

    def remember_member(self, member_id: str) -> None:
        self._identity.member_id = member_id
        self._save()

    @property
    def started_with(self) -> dict[str, str]:
        """The last value of each option that `remember_start` was given."""
        return dict(self._identity.started_with)

    def remember_start(self, options: dict[str, str]) -> None:
        self._identity.started_with |= options
        self._save()

    def _save(self) -> None:
        try:
            with atomic_write(self._file, overwrite=True) as draft:
                draft.write_bytes(msgspec.json.encode(self._identity))
        except OSError as error:
            raise UserError(f"cannot write {self._file}: {error.strerror}. Check that the disk has room.") from None

    def _read(self) -> _Identity:
        content = self._file.read_bytes()
        try:
            check_format(self.path, msgspec.json.decode(content, type=_Format).format, FORMAT)
            return msgspec.json.decode(content, type=_Identity)
        except msgspec.DecodeError as error:
            raise self._unusable(f"has a damaged {_IDENTITY} ({error})") from None

    def _check_origin(self, expected: _Identity) -> None:
        found = self._identity
        if found.cluster_id != expected.cluster_id:
            raise self._unusable(f"holds state from Kafka cluster {found.cluster_id}, not {expected.cluster_id}")
        if found.prefix != expected.prefix:
            raise self._unusable(f"holds state for --prefix {found.prefix}, not {expected.prefix}")
        if found.changelog_id != expected.changelog_id:
            raise self._unusable("holds state from topics that have since been deleted and created again")

    def _unusable(self, problem: str) -> UserError:
        return UserError(
            f"{self.path} {problem}. Check --broker and --prefix, or name an empty --data-dir, which the worker "
            "fills from the changelog."
        )


@contextmanager
def open_folder(path: Path, prefix: str, layout: TopicLayout, changelog: str) -> Iterator[StateFolder]:
    """Creates the folder if need be, and holds its lock during the block."""
    path = path.resolve()
    with lock_folder(path, Path("worker.lock"), "worker"):
        changelog_id = layout.topics[changelog].id
        yield StateFolder(path, _Identity(FORMAT, layout.cluster_id, prefix, changelog_id, uuid.uuid4().hex))
