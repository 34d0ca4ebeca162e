"""One partition's state in RocksDB, behind a write-behind cache. RocksDB only ever receives committed values."""

import time
from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cache
from itertools import repeat
from pathlib import Path
from typing import Any

from rocksdict import (
    BlockBasedOptions,
    BottommostLevelCompaction,
    Cache,
    CompactOptions,
    DBCompressionType,
    Options,
    Rdict,
    WriteBatch,
)

from lendstream.errors import UserError

Changes = dict[bytes, bytes | None]

BLOCK_CACHE_BYTES = 64 << 20
# Shared by the partitions of one process, so that memory does not grow with their number.
WRITE_BEHIND_BYTES = 96 << 20
# Bounds how much of the changelog a restart reads again.
WRITE_BEHIND_SECONDS = 20
_ENTRY_OVERHEAD_BYTES = 200
_UNCACHED = object()


@cache
def _block_cache() -> Cache:
    return Cache(BLOCK_CACHE_BYTES)


def database_options() -> Options:
    table = BlockBasedOptions()
    table.set_block_cache(_block_cache())
    table.set_bloom_filter(10, block_based=False)
    table.set_cache_index_and_filter_blocks(True)
    table.set_pin_l0_filter_and_index_blocks_in_cache(True)
    options = Options(raw_mode=True)
    options.create_if_missing(True)
    options.set_block_based_table_factory(table)
    options.set_compression_type(DBCompressionType.lz4())
    options.set_write_buffer_size(8 << 20)
    options.set_max_open_files(256)
    options.set_keep_log_file_num(2)
    # The manifest lists each file's first and last key. A new one at each change forgets those of deleted files.
    options.set_max_manifest_file_size(1)
    return options


def open_database(folder: Path) -> Rdict:
    return Rdict(str(folder), database_options())


def write_batch(database: Rdict, changes: Mapping[bytes, bytes | None]) -> None:
    batch = WriteBatch(raw_mode=True)
    # In key order, RocksDB's skip list finds each place near the last.
    for key in sorted(changes):
        value = changes[key]
        if value is None:
            batch.delete(key)
        else:
            batch.put(key, value)
    with _explained(database):
        database.write(batch)


def compact(database: Rdict) -> None:
    """Rewrites all files, so that none holds a deleted or replaced value. Slow, but other threads run meanwhile."""
    options = CompactOptions()
    options.set_bottommost_level_compaction(BottommostLevelCompaction.force())
    flush_database(database)
    with _explained(database):
        database.compact_range(None, None, options)
        # `compact_range` reports no failure.
        if database.property_int_value("rocksdb.background-errors"):
            raise OSError("a compaction failed")


def flush_database(database: Rdict) -> None:
    """Moves the write-ahead log's content into a table file, and deletes the log."""
    with _explained(database):
        database.flush()


@contextmanager
def _explained(database: Rdict) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # rocksdict raises nothing narrower.
        raise UserError(f"cannot write to {database.path()}: {error}. Check that the disk has room.") from None


class RocksStore:
    """A `Store` whose writes are taken for a commit, and then cached until they are flushed to RocksDB.

    People act in bursts, so a value is usually replaced many times before it is flushed.
    What a crash loses from the cache is still in the changelog, after the offset stored with the last batch.
    """

    def __init__(self, database: Rdict, shared_by: int = 4) -> None:
        """`shared_by` is the number of partitions that this process holds."""
        self._database = database
        self._limit_bytes = WRITE_BEHIND_BYTES // shared_by
        # What RocksDB lacks, from the newest to the oldest.
        self._untaken: Changes = {}
        self._in_flight: deque[Changes] = deque()
        self._committed: Changes = {}
        self._committed_bytes = 0
        self._flushed_at = time.monotonic()

    def get(self, key: bytes) -> bytes | None:
        for changes in self._untaken, *self._in_flight, self._committed:
            if key in changes:
                return changes[key]
        return self._database.get(key)

    def get_many(self, keys: Sequence[bytes]) -> list[bytes | None]:
        values: list[Any] = list(map(self._committed.get, keys, repeat(_UNCACHED)))
        for changes in *reversed(self._in_flight), self._untaken:
            if changes:
                values = list(map(changes.get, keys, values))
        if uncached := [index for index, value in enumerate(values) if value is _UNCACHED]:
            stored: Any = self._database.get([keys[index] for index in uncached])
            for index, value in zip(uncached, stored, strict=True):
                values[index] = value
        return values

    def put(self, key: bytes, value: bytes) -> None:
        self._untaken[key] = value

    def delete(self, key: bytes) -> None:
        self._untaken[key] = None

    def scan(self, start: bytes, stop: bytes, limit: int) -> list[tuple[bytes, bytes]]:
        layers = self._committed, *reversed(self._in_flight), self._untaken
        latest = {key: value for changes in layers for key, value in changes.items() if start <= key < stop}
        found = [(key, value) for key, value in latest.items() if value is not None]
        wanted = len(found) + limit
        cursor = self._database.iter()
        cursor.seek(start)
        while len(found) < wanted and cursor.valid() and (key := cursor.key()) < stop:
            if key not in latest:
                found.append((key, cursor.value()))
            cursor.next()
        cursor.status()
        return sorted(found)[:limit]

    def take_changes(self) -> Changes:
        changes, self._untaken = self._untaken, {}
        if changes:
            self._in_flight.appendleft(changes)
        return changes

    def mark_committed(self, changes: Changes, extra: Mapping[bytes, bytes] | None = None) -> None:
        """Call with each result of `take_changes`, in order."""
        if changes:
            self._in_flight.pop()
        committed = self._committed
        count_before = len(committed)
        committed.update(changes)
        if added := len(committed) - count_before:
            mean_bytes = sum(map(len, filter(None, changes.values()))) // len(changes)
            self._committed_bytes += added * (mean_bytes + _ENTRY_OVERHEAD_BYTES)
        committed.update(extra or {})
        if self._committed_bytes > self._limit_bytes or time.monotonic() - self._flushed_at > WRITE_BEHIND_SECONDS:
            self.flush()

    def unwritten_keys(self) -> int:
        return len(self._committed)

    def flush(self) -> None:
        write_batch(self._database, self._committed)
        self._committed, self._committed_bytes, self._flushed_at = {}, 0, time.monotonic()
