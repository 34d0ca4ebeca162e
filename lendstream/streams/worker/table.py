"""The Faust table that holds the engine's state, and this worker's copy of each of its partitions."""

import shutil
import time
from collections.abc import Set
from pathlib import Path
from typing import Any, cast

import faust
from faust.stores import rocksdb
from rocksdict import Rdict

from lendstream.errors import UserError
from lendstream.streams.store import Changes, RocksStore, open_database, write_batch
from lendstream.times import now_ms

# Long enough for a partition to come back in a rolling restart. Erasures no longer reach such a folder.
UNASSIGNED_GRACE_S = 600
_CURRENT_KEY = b"__faust\0current_ms__"
# Stored beside the state, but never in the changelog.
CHECKPOINT_KEYS = (rocksdb.Store.offset_key, _CURRENT_KEY)


class Databases(rocksdb.Store):
    """Faust's RocksDB store, one database for each partition, with bounded caches."""

    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options)
        self._unassigned_since: dict[Path, float] = {}

    def open(self, partition: int) -> Rdict:
        return cast(Rdict, self._db_for_partition(partition))

    def _open_for_partition(self, partition: int) -> Rdict:
        folder = self.partition_path(partition)
        try:
            return open_database(folder)
        except Exception as error:  # rocksdict raises nothing narrower.
            raise UserError(
                f"cannot open {folder}: {error}. If it is damaged, delete it: the worker restores it from Kafka."
            ) from None

    def wipe(self, partition: int) -> None:
        self._dbs.pop(partition).close()
        self._remove(self.partition_path(partition))

    def keep_only(self, partitions: Set[int]) -> None:
        """Closes the others, and in time deletes them."""
        for partition in self._dbs.keys() - partitions:
            self._dbs.pop(partition).close()
        now = time.monotonic()
        unassigned = set(self.path.glob("*.db")) - {self.partition_path(partition) for partition in partitions}
        self._unassigned_since = {folder: self._unassigned_since.get(folder, now) for folder in unassigned}
        for folder, since in self._unassigned_since.items():
            if now - since >= UNASSIGNED_GRACE_S:
                self._remove(folder)

    def _remove(self, folder: Path) -> None:
        # Renamed first, so that a crash leaves no half of a database to be opened.
        doomed = folder.with_name("deleted.db")
        if folder != doomed:
            shutil.rmtree(doomed, ignore_errors=True)
        shutil.rmtree(folder.rename(doomed))


class StateTable(faust.Table):  # type: ignore[type-arg]
    def _new_store(self) -> Databases:
        return Databases("rocksdb://", self.app, self, table_name=self.name, loop=self.loop)


class Replica:
    """One partition's state, equal to its changelog up to `next_offset`."""

    def __init__(self, database: Rdict, shared_by: int) -> None:
        self.database = database
        self.store = RocksStore(database, shared_by)
        last_offset, current_ms = map(database.get, CHECKPOINT_KEYS)
        self.next_offset = int(last_offset or -1) + 1
        # When this copy last had all that the changelog held, or was empty.
        self.current_ms = int(current_ms or now_ms())

    def mark_committed(self, changes: Changes, next_offset: int) -> None:
        """For changes made through `store`."""
        self.store.mark_committed(changes, self._move_to(next_offset))

    def apply(self, changes: Changes, next_offset: int) -> None:
        """For changes read from the changelog."""
        write_batch(self.database, {**changes, **self._move_to(next_offset)})

    def flush(self) -> None:
        self.mark_committed({}, self.next_offset)
        self.store.flush()

    def _move_to(self, next_offset: int) -> dict[bytes, bytes]:
        """Returns the checkpoint, which must reach RocksDB in one batch with the changes."""
        self.next_offset = next_offset
        return dict(zip(CHECKPOINT_KEYS, (b"%d" % (next_offset - 1), b"%d" % self.current_ms), strict=True))
