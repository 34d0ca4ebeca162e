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
from lendstream.config.kafka import CHANGELOG, KafkaSettings
from lendstream.errors import UserError
from lendstream.streams.topics import TopicLayout

FORMAT = 1
_IDENTITY = "worker.json"


class _Format(msgspec.Struct):
    format: int


class _Identity(_Format):
    cluster_id: str
    prefix: str
    changelog_id: str
    worker_id: str
    member_id: str | None = None


class StateFolder:
    def __init__(self, path: Path, settings: KafkaSettings, layout: TopicLayout) -> None:
        self.path = path
        self._file = path / _IDENTITY
        expected = _Identity(FORMAT, layout.cluster_id, settings.prefix, layout.topic_ids[CHANGELOG], uuid.uuid4().hex)
        self._identity = self._read() if self._file.exists() else expected
        self._check_origin(expected)
        self.remember_member(self._identity.member_id)
        # A restart keeps the id, and so aborts its own open transaction at once. A copy of the folder gets another.
        place = f"{self._identity.worker_id} {socket.gethostname()} {path}".encode(errors="surrogateescape")
        self.transactional_id = f"{settings.group}.{hashlib.sha256(place).hexdigest()[:16]}"

    @property
    def last_member_id(self) -> str | None:
        return self._identity.member_id

    def remember_member(self, member_id: str | None) -> None:
        self._identity.member_id = member_id
        with atomic_write(self._file, overwrite=True) as draft:
            draft.write_bytes(msgspec.json.encode(self._identity))

    def _read(self) -> _Identity:
        content = self._file.read_bytes()
        try:
            if (found := msgspec.json.decode(content, type=_Format).format) > FORMAT:
                raise UserError(f"{self.path} has format {found}, and this release reads {FORMAT}. Upgrade Lendstream.")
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
def locked(path: Path) -> Iterator[Path]:
    """Creates the folder if need be, and yields its full path."""
    path = path.resolve()
    with lock_folder(path, Path("worker.lock"), "worker"):
        yield path
