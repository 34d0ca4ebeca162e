"""Reads one person's part of the workers' state from its changelog, which is what every worker's disk copies."""

from collections.abc import Callable
from typing import Any, Self

from lendstream.config.kafka import CHANGELOG, KafkaSettings
from lendstream.engine.inspection import entity_rows, own_records
from lendstream.engine.state import keys
from lendstream.events.partitioning import partition_of
from lendstream.store import MemoryStore
from lendstream.streams.reading import Reader


class _Excerpt:
    """The entries of one partition whose keys pass a test."""

    def __init__(self, reader: Reader, partition: int, wanted: Callable[[bytes], bool]) -> None:
        self._reader, self._wanted = reader, wanted
        self._lane = reader.partitions[partition]
        self._store, self._read_to = MemoryStore(), 0

    def refreshed(self) -> MemoryStore:
        extent = self._reader.extents([self._lane])[self._lane]
        for batch in self._reader.read({self._lane: range(max(extent.start, self._read_to), extent.stop)}):
            for record in batch:
                if not (record.key and self._wanted(record.key)):
                    continue
                if record.value is None:
                    self._store.delete(record.key)
                else:
                    self._store.put(record.key, record.value)
        self._read_to = extent.stop
        return self._store


class StateOf:
    def __init__(self, settings: KafkaSettings, applicant_id: str) -> None:
        self._applicant_id, self._reader = applicant_id, Reader(settings, [CHANGELOG])
        name, marker = applicant_id.encode(), keys.erased(applicant_id)
        partition = partition_of(name, len(self._reader.partitions))
        self._own = _Excerpt(self._reader, partition, lambda key: name in key or key in (keys.ROSTER, marker))
        # Remembered, since the tape that names them is the first thing that an erasure removes.
        self._entities: dict[bytes, _Excerpt] = {}

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._reader.close()

    def read(self) -> dict[str, list[dict[str, Any]]]:
        records, entities = own_records(self._own.refreshed(), self._applicant_id)
        for entity in entities - self._entities.keys():
            self._entities[entity] = self._follow(entity)
        shared = [
            row
            for entity, excerpt in sorted(self._entities.items())
            for row in entity_rows(excerpt.refreshed(), entity, self._applicant_id)
        ]
        return records | {"shared tapes": shared}

    def _follow(self, entity: bytes) -> _Excerpt:
        return _Excerpt(self._reader, keys.owner(entity, len(self._reader.partitions)), lambda key: entity in key)
