"""Reads one person's part of the workers' state from its changelog, which is what every worker's disk copies."""

from collections.abc import Callable, Iterable
from typing import Any, Self

from aiokafka import TopicPartition

from lendstream.config.kafka import CHANGELOG, KafkaSettings
from lendstream.engine.inspection import entity_rows, own_records
from lendstream.engine.migration import RELEASED_ERASED, RELEASED_ROSTER_KEY
from lendstream.engine.state import keys
from lendstream.events.partitioning import partition_of
from lendstream.features.online.window_store import owner_of
from lendstream.store import MemoryStore
from lendstream.streams.follower import partition_of_batch
from lendstream.streams.reading import Reader

# An erasure's key is a salted hash, so all are read, along with the records that hold the salt and the format.
_ALWAYS_READ = (keys.PROGRESS, keys.UPKEEP, keys.ERASED, RELEASED_ROSTER_KEY, RELEASED_ERASED)


class _Excerpt:
    """The entries of some partitions whose keys pass a test. Each refresh reads only what is new."""

    def __init__(self, reader: Reader, partitions: Iterable[int], wanted: Callable[[bytes], bool]) -> None:
        self._reader, self._wanted = reader, wanted
        self._read_to: dict[TopicPartition, int] = {reader.partitions[number]: 0 for number in partitions}
        self.stores = {partition.partition: MemoryStore() for partition in self._read_to}

    def refresh(self) -> None:
        extents = self._reader.extents(list(self._read_to))
        spans = {each: range(max(extent.start, self._read_to[each]), extent.stop) for each, extent in extents.items()}
        for batch in self._reader.read(spans):
            store = self.stores[partition_of_batch(batch).partition]
            for record in batch:
                if not (record.key and self._wanted(record.key)):
                    continue
                if record.value is None:
                    store.delete(record.key)
                else:
                    store.put(record.key, record.value)
        self._read_to = {partition: extent.stop for partition, extent in extents.items()}


class PersonState:
    """Reads the person's own partition, and then, all in one pass, the devices and other entities that they touched."""

    def __init__(self, settings: KafkaSettings, applicant_id: str) -> None:
        self._applicant_id, self._reader = applicant_id, Reader(settings, [CHANGELOG])
        name = applicant_id.encode()
        self._partition = partition_of(name, len(self._reader.partitions))
        self._own = _Excerpt(self._reader, [self._partition], lambda key: name in key or key.startswith(_ALWAYS_READ))
        # Remembered, since the events that name them are the first thing that an erasure removes.
        self._entities: dict[bytes, MemoryStore] = {}
        self._shared: list[_Excerpt] = []

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._reader.close()

    def read(self) -> dict[str, list[dict[str, Any]]]:
        self._own.refresh()
        records, entities = own_records(MemoryStore(self._own.stores[self._partition]), self._applicant_id)
        if new := entities - self._entities.keys():
            owners = {entity: keys.owner(entity, len(self._reader.partitions)) for entity in new}
            self._shared.append(_Excerpt(self._reader, set(owners.values()), lambda key: owner_of(key) in owners))
            self._entities |= {entity: self._shared[-1].stores[owner] for entity, owner in owners.items()}
        for excerpt in self._shared:
            excerpt.refresh()
        rows = [
            row for key in sorted(self._entities) for row in entity_rows(self._entities[key], key, self._applicant_id)
        ]
        return records | {"shared tapes": rows}
