"""The Faust table that holds the state, and this worker's copy of each of its partitions."""

import logging
import shutil
import threading
import time
from collections.abc import Mapping, Set
from concurrent.futures import Future, ThreadPoolExecutor, wait
from pathlib import Path
from typing import Any, NamedTuple, cast

import faust
from faust.stores import rocksdb
from rocksdict import Rdict

from lendstream.errors import UserError
from lendstream.streams.store import Changes, RocksStore, compact, flush_database, open_database, write_batch
from lendstream.times import now_ms

logger = logging.getLogger(__name__)
# A subclass of one of Faust's services would otherwise log each of its starts and stops as Lendstream's own.
FAUST_LOGGER = logging.getLogger("faust")

# Long enough for a partition to come back in a rolling restart. Erasures no longer reach such a folder.
UNASSIGNED_GRACE_S = 600
# Compactions for erasures take at most this share of the time.
COMPACTION_SHARE = 0.2

# These are stored beside the state, but never in the changelog.
OFFSET_KEY = rocksdb.Store.offset_key
CURRENT_KEY = b"__faust\0current_ms__"
# How far the changelog had come at the last erasure, and at the last erasure that a compaction followed.
_ERASED_KEY, _COMPACTED_KEY = b"__faust\0erased__", b"__faust\0compacted__"
LOCAL_KEYS = (OFFSET_KEY, CURRENT_KEY, _ERASED_KEY, _COMPACTED_KEY)


class Replica:
    """One partition's state, equal to its changelog up to `next_offset`.

    `shared_by` is the number of partitions that this worker holds, and `erasure_keys` are the `Topology`'s.
    """

    def __init__(self, database: Rdict, shared_by: int, erasure_keys: tuple[bytes, ...] = ()) -> None:
        self.database = database
        self.store = RocksStore(database, shared_by)
        self.next_offset = int(database.get(OFFSET_KEY) or -1) + 1
        # When this copy last had all that the changelog held, or was empty.
        self.current_ms = int(database.get(CURRENT_KEY) or now_ms())
        self.erased_offset = int(database.get(_ERASED_KEY) or 0)
        self._erasure_keys = erasure_keys

    @property
    def needs_compaction(self) -> bool:
        """Whether RocksDB's files may still hold data that was erased."""
        return self.erased_offset > int(self.database.get(_COMPACTED_KEY) or 0)

    def is_stale(self, delete_retention_ms: int) -> bool:
        """Whether Kafka's compaction may have removed the record of a deletion that this copy has not seen."""
        return self.next_offset > 0 and now_ms() - self.current_ms > delete_retention_ms // 2

    def mark_committed(self, changes: Changes, next_offset: int) -> None:
        """For changes made through `store`."""
        self.store.mark_committed(changes, self._advance(changes, next_offset))

    def apply(self, changes: Changes, next_offset: int) -> None:
        """For changes read from the changelog."""
        write_batch(self.database, {**changes, **self._advance(changes, next_offset)})

    def flush(self) -> None:
        self.mark_committed({}, self.next_offset)
        self.store.flush()

    def _advance(self, changes: Changes, next_offset: int) -> dict[bytes, bytes]:
        """Returns the local keys, which must reach RocksDB in one batch with the changes."""
        self.next_offset, prefixes = next_offset, self._erasure_keys
        if [key for key in changes if key.startswith(prefixes) and changes[key] is not None]:
            self.erased_offset = next_offset
        numbers = {OFFSET_KEY: next_offset - 1, CURRENT_KEY: self.current_ms, _ERASED_KEY: self.erased_offset}
        return {key: b"%d" % number for key, number in numbers.items()}


class _Compaction(NamedTuple):
    partition: int
    outcome: Future[None]
    cancelled: threading.Event


class Databases(rocksdb.Store):
    """Faust's RocksDB store, with one database for each partition."""

    logger = FAUST_LOGGER

    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options)
        self._unassigned_since: dict[Path, float] = {}
        self._compactor = ThreadPoolExecutor(1, "compaction")
        self._compaction: _Compaction | None = None
        self._compacted_at: dict[int, float] = {}
        self._rest_until = 0.0

    def open(self, partition: int) -> Rdict:
        return cast(Rdict, self._db_for_partition(partition))

    def wipe(self, partition: int) -> None:
        self._close(partition)
        self._remove(self.partition_path(partition))

    def keep_only(self, partitions: Set[int]) -> None:
        """Closes the other partitions' databases, and in time deletes them."""
        for partition in self._dbs.keys() - partitions:
            self._close(partition)
        now = time.monotonic()
        unassigned = set(self.path.glob("*.db")) - {self.partition_path(partition) for partition in partitions}
        self._unassigned_since = {folder: self._unassigned_since.get(folder, now) for folder in unassigned}
        for folder, since in self._unassigned_since.items():
            if now - since >= UNASSIGNED_GRACE_S:
                self._remove(folder)

    def compact_erased(self, replicas: Mapping[int, Replica]) -> None:
        """Starts to rewrite, in the background, the files of one replica that has had an erasure. They take turns."""
        if self._compaction and self._compaction.outcome.done():
            ended, self._compaction = self._compaction, None
            ended.outcome.result()
        if self._compaction or time.monotonic() < self._rest_until:
            return
        if due := [partition for partition, replica in replicas.items() if replica.needs_compaction]:
            partition = min(due, key=lambda each: self._compacted_at.get(each, 0))
            self._compacted_at[partition] = time.monotonic()
            replica = replicas[partition]
            replica.flush()
            cancelled = threading.Event()
            outcome = self._compactor.submit(self._compact, replica.database, replica.erased_offset, cancelled)
            self._compaction = _Compaction(partition, outcome, cancelled)

    def _compact(self, database: Rdict, erased_offset: int, cancelled: threading.Event) -> None:
        began = time.monotonic()
        compact(database)
        if not cancelled.is_set():
            write_batch(database, {_COMPACTED_KEY: b"%d" % erased_offset})
            # This also starts a manifest that does not name the keys of the files that were just replaced.
            flush_database(database)
        self._rest_until = began + (time.monotonic() - began) / COMPACTION_SHARE

    def _open_for_partition(self, partition: int) -> Rdict:
        folder = self.partition_path(partition)
        try:
            return open_database(folder)
        except Exception as error:  # rocksdict raises nothing narrower.
            raise UserError(
                f"cannot open {folder}: {error}. If it is damaged, delete it: the worker restores it from Kafka."
            ) from None

    def _close(self, partition: int) -> None:
        database = self._dbs.pop(partition)
        if self._compaction and self._compaction.partition == partition:
            # It starts over when the database is next opened.
            self._compaction.cancelled.set()
            database.cancel_all_background(False)
            wait([self._compaction.outcome])
            self._compaction = None
        try:
            database.close()
        except Exception as error:
            # The changelog has all that it lacks, and a worker with a full disk must still leave its group.
            logger.warning("The state of partition %d was not closed cleanly: %s", partition, error)

    def _remove(self, folder: Path) -> None:
        # Renamed first, so that a crash leaves no half of a database to be opened.
        doomed = folder.with_name("deleted.db")
        if folder != doomed:
            shutil.rmtree(doomed, ignore_errors=True)
        shutil.rmtree(folder.rename(doomed))


class StateTable(faust.Table):  # type: ignore[type-arg]
    logger = FAUST_LOGGER

    def _new_store(self) -> Databases:
        return Databases("rocksdb://", self.app, self, table_name=self.name, loop=self.loop)
