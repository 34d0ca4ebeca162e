"""The step of `lendstream ingest`: decode, convert, merge by time, link, and publish.

Any process converts its share of the lender's partitions. Linking needs a person's messages from all of them in one
order, so it is done by the process that holds partition 0. The others send it their events through the exchange topic.
"""

import asyncio
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence, Set
from contextlib import suppress
from dataclasses import dataclass
from typing import TYPE_CHECKING

import msgspec

from lendstream import times
from lendstream.engine.outputs import Emitter
from lendstream.engine.ports import FetchResult, Record, StepResult, TopicPartition
from lendstream.events.control import LIVE, mode_of
from lendstream.events.decoding import InvalidEventError, read_event
from lendstream.events.partitioning import partition_of
from lendstream.events.topics import APPLICANTS, APPLICATIONS, OUTCOMES
from lendstream.history.mapping import schema
from lendstream.history.mapping.linker import Linker
from lendstream.history.mapping.mapped_events import RANKS, MappedEvent
from lendstream.services.ingest.converter import TableConverter
from lendstream.services.ingest.merge import Entry, Merge, Original
from lendstream.store import Store
from lendstream.streams.topics import INBOX, INGEST_EXCHANGE, Topic, origin_of
from lendstream.streams.worker.topology import Processor

if TYPE_CHECKING:
    from lendstream.services.ingest.schema_registry import SchemaRegistry

LINKING_PARTITION = 0
LAST_ERASURE = b"\2erasure"
UNKNOWN_APPLICATION = (
    "the outcome names no applicant, and its application has not been ingested. Map `applicant_id` in its section, "
    "or resubmit it once the application has come"
)
# Stands for the topic of an erasure that was read from `applicants`, and so is published already.
_PUBLISHED = "published"
_RANKS = RANKS | {_PUBLISHED: RANKS[APPLICANTS]}
_SWEEP_EVERY_MS, _SWEPT_AT_ONCE = 10_000, 2000

_encode_event, _encode_entry = msgspec.json.Encoder().encode, msgspec.msgpack.Encoder().encode
_decode_entry = msgspec.msgpack.Decoder(Entry).decode


@dataclass(frozen=True)
class Plan:
    """What the processes of one ingest share. Topics go by their short names."""

    mapping: schema.Mapping
    converters: Mapping[str, list[TableConverter]]
    # The lender's topics, the inbox, the exchange and `applicants`.
    topics: dict[str, Topic]
    registry: "SchemaRegistry | None" = None

    def owner_of(self, place: TopicPartition) -> int:
        """The partition of ingest's own state that reads it. The lender's topics may have any partition count."""
        is_for_linker = place.topic in (INGEST_EXCHANGE, APPLICANTS)
        return LINKING_PARTITION if is_for_linker else place.partition % self.topics[INBOX].partition_count

    def places(self, partitions: Set[int]) -> list[TopicPartition]:
        every = (TopicPartition(name, p) for name, topic in self.topics.items() for p in range(topic.partition_count))
        return [place for place in every if self.owner_of(place) in partitions]


class IngestProcessor(Processor):
    def __init__(self, plan: Plan, stores: Mapping[int, Store], clock: Callable[[], int] = times.now_ms) -> None:
        self._plan, self._stores, self._clock = plan, stores, clock
        self._merge = Merge(plan.places(stores.keys()))
        self._linker = Linker(plan.mapping, stores[LINKING_PARTITION]) if LINKING_PARTITION in stores else None
        self._relayed = {
            place for place in self._merge.inputs if place.topic == INGEST_EXCHANGE and place.partition not in stores
        }
        self._positions = {
            place: int(stored)
            for place in self._merge.inputs
            if (stored := stores[plan.owner_of(place)].get(self._position_key(place)))
        }
        self._framed: dict[bytes, object] = {}
        self._out = Emitter(min(stores))
        self._sweep_due_ms = self._latest_ms = -times.NEVER

    def positions(self) -> Mapping[TopicPartition, int]:
        return dict(self._positions)

    def paused(self) -> Set[TopicPartition]:
        return self._merge.paused()

    def report(self) -> Mapping[int, int]:
        seen = [entry.seen_ms for each in self._merge.inputs.values() for entry in each.waiting[:1]]
        return {min(self._stores): min(seen)} if seen else {}

    async def prepare(self, batches: Sequence[FetchResult]) -> None:
        if self._plan.registry is not None:
            values = (r.value for batch in batches if batch.topic != INGEST_EXCHANGE for r in batch.records)
            framed = [value for value in values if value and value[0] == 0]
            self._framed = await asyncio.to_thread(_decode_all, self._plan.registry, framed) if framed else {}

    def step(self, batches: Sequence[FetchResult], now_ms: int) -> StepResult:
        self._out.result = result = StepResult()
        seen_ms = self._clock()
        self._read(batches, seen_ms)
        released = self._merge.release()
        for entry in (entry for entries in released.values() for entry in entries if entry.problem):
            self._dead_letter(entry, entry.problem or "")
        if self._linker:
            self._link(self._linker, [entry for entries in released.values() for entry in entries], seen_ms)
        else:
            self._relay(released, seen_ms)
        for place, each in self._merge.inputs.items():
            if (position := each.position) is not None and position != self._positions.get(place):
                self._positions[place] = result.positions[place] = position
                self._stores[self._plan.owner_of(place)].put(self._position_key(place), b"%d" % position)
        result.unfinished = any(
            each.waiting and each.waiting[-1].seen_ms > seen_ms for each in self._merge.inputs.values()
        )
        return result

    def _position_key(self, place: TopicPartition) -> bytes:
        """By the topic's id, so that a topic which is created again is read from its start."""
        return f"\1{self._plan.topics[place.topic].id}:{place.partition}".encode()

    def _read(self, batches: Sequence[FetchResult], seen_ms: int) -> None:
        inputs, paused = self._merge.inputs, self._merge.paused()
        entries = self._convert(
            [batch for batch in batches if batch.topic not in (INGEST_EXCHANGE, APPLICANTS)], seen_ms
        )
        if self._linker and any(e.topic == APPLICATIONS for each in entries.values() for x in each for e in x.events):
            # One fetch can hold an application and lack a click that was sent before it, so these wait for the next.
            for entry in (entry for each in entries.values() for entry in each):
                entry.seen_ms += 1
        for batch in batches:
            source = inputs[place := TopicPartition(batch.topic, batch.partition)]
            if batch.topic == INGEST_EXCHANGE:
                entries[place] = list(map(_relayed_entry, batch.records))
            elif batch.topic == APPLICANTS:
                entries[place] = list(filter(None, (_erasure(record, seen_ms) for record in batch.records)))
            source.add(entries[place], batch.next_offset)
            if place not in self._relayed:
                # A lender's open transaction holds up only its own partition.
                end = batch.end_offset if batch.topic == INGEST_EXCHANGE else batch.stable_offset
                source.is_at_end = batch.next_offset >= end
            elif last := entries[place][-1:]:
                source.caught_up_ms = last[0].seen_ms if last[0].is_caught_up else None
        for place, source in inputs.items():
            if place not in self._relayed:
                source.caught_up_ms = seen_ms if source.is_at_end and place not in paused else None

    def _convert(self, batches: list[FetchResult], seen_ms: int) -> defaultdict[TopicPartition, list[Entry]]:
        """All of a topic's partitions are converted at once, since each call has a fixed cost."""
        entries: defaultdict[TopicPartition, list[Entry]] = defaultdict(list)
        by_origin: defaultdict[str, list[tuple[Entry, Record, FetchResult]]] = defaultdict(list)
        for batch in batches:
            found, origin = entries[TopicPartition(batch.topic, batch.partition)], origin_of(batch.topic)
            for record in batch.records:
                found.append(entry := Entry(record.offset, -times.NEVER, seen_ms, []))
                if batch.topic == INBOX:
                    origin = (record.key or b"").decode(errors="replace")
                by_origin[origin].append((entry, record, batch))
        for origin, items in by_origin.items():
            self._out.result.tally.events[origin if origin in self._plan.converters else INBOX] += len(items)
            self._fill(origin, items)
        return entries

    def _fill(self, origin: str, items: list[tuple[Entry, Record, FetchResult]]) -> None:
        converters, messages = self._plan.converters.get(origin, ()), {}
        for number, (entry, record, _) in enumerate(items):
            try:
                if not converters:
                    raise ValueError(f"no table of the mapping reads {origin:.249}")
                messages[number] = self._decode(record.value)
            except (ValueError, RecursionError) as error:
                entry.problem = str(error)
        converted = [converter.convert(messages) for converter in converters]
        for number, (entry, record, batch) in enumerate(items):
            for events, problems in converted:
                entry.events += events.get(number, ())
                entry.problem = entry.problem or problems.get(number)
            _date(entry, min(record.timestamp, entry.seen_ms))
            if entry.problem or any(event.topic == OUTCOMES and not event.applicant_id for event in entry.events):
                whose = next(filter(None, (each.applicant_in(messages.get(number)) for each in converters)), "")
                topic = f"{INBOX}:{origin:.249}" if batch.topic == INBOX else batch.topic
                key = whose.encode(errors="replace") or None
                entry.original = Original(topic, batch.partition, record.offset, record.timestamp, key, record.value)

    def _decode(self, value: bytes | None) -> object:
        if not value:
            return None
        if value[0] != 0:
            return msgspec.json.decode(value)
        if self._plan.registry is None:
            raise ValueError("the message is in the schema registry's framing. Start ingest with --schema-registry")
        if isinstance(message := self._framed[value], ValueError):
            raise message
        return message

    def _relay(self, released: Mapping[TopicPartition, list[Entry]], seen_ms: int) -> None:
        relayed: dict[int, list[Entry]] = {partition: [] for partition in self._stores}
        for place, entries in released.items():
            relayed[self._plan.owner_of(place)] += (entry for entry in entries if entry.events)
        reached_ms = max((entries[-1].time_ms for entries in released.values()), default=-times.NEVER)
        report = Entry(0, reached_ms, seen_ms, [], is_caught_up=self._merge.is_caught_up)
        for partition, entries in relayed.items():
            entries.sort(key=lambda entry: entry.time_ms)
            for entry in (*entries, report):
                entry.problem = None
                self._out.result.outputs[TopicPartition(INGEST_EXCHANGE, partition)].append(
                    (None, _encode_entry(entry))
                )

    def _link(self, linker: Linker, entries: list[Entry], seen_ms: int) -> None:
        turns = [(entry, event) for entry in entries for event in entry.events]
        turns.sort(key=lambda turn: (turn[0].time_ms, _RANKS[turn[1].topic]))
        outputs, partition_count = self._out.result.outputs, self._plan.topics[APPLICANTS].partition_count
        for entry, taken in turns:
            if taken.erase:
                self._stores[LINKING_PARTITION].put(LAST_ERASURE, b"%d" % seen_ms)
            for event in linker.erase(taken) if taken.topic == _PUBLISHED else linker.take(taken):
                if event.applicant_id is None:
                    self._dead_letter(entry, UNKNOWN_APPLICATION)
                    continue
                key = event.applicant_id.encode()
                place = TopicPartition(event.topic, partition_of(key, partition_count))
                outputs[place].append((key, _encode_event(event.finished())))
        linker.state.save()
        self._latest_ms = max([self._latest_ms, *(entry.time_ms for entry, _ in turns[-1:])])
        if turns and seen_ms >= self._sweep_due_ms:
            linker.state.sweep(self._latest_ms, _SWEPT_AT_ONCE)
            self._sweep_due_ms = seen_ms + _SWEEP_EVERY_MS

    def _dead_letter(self, entry: Entry, problem: str) -> None:
        if original := entry.original:
            self._out.dead_letter(original.topic, original.partition, original, problem)
            # Several of a message's sections may fail, but it is one dead letter.
            entry.original = None


def _decode_all(registry: "SchemaRegistry", messages: list[bytes]) -> dict[bytes, object]:
    """Each message's content, or the error that says why it has none."""
    decoded: dict[bytes, object] = {}
    for message in messages:
        try:
            decoded[message] = registry.decode(message)
        except ValueError as error:
            decoded[message] = error
    return decoded


def _date(entry: Entry, arrived_ms: int) -> None:
    """An event with no time, or with only its day, is dated when it arrived."""
    earliest_ms = entry.seen_ms
    for event in entry.events:
        if event.time is None:
            event.time = arrived_ms
        elif event.until_ms is not None and event.topic != APPLICATIONS:
            event.time = max(event.time, min(event.until_ms, arrived_ms))
        earliest_ms = min(earliest_ms, max(event.time, event.updated_ms or event.time))
    if entry.events:
        entry.time_ms = earliest_ms


def _relayed_entry(record: Record) -> Entry:
    entry = _decode_entry(record.value or b"")
    entry.offset = record.offset
    return entry


def _erasure(record: Record, seen_ms: int) -> Entry | None:
    """A live request for erasure reaches ingest's state too, however it was sent."""
    with suppress(InvalidEventError):
        event = read_event(APPLICANTS, record.value, seen_ms)
        if event.erase and mode_of(record.headers) is LIVE:
            request = MappedEvent(_PUBLISHED, None, event.time, event.event_id, event.applicant_id, erase=True)
            return Entry(record.offset, min(record.timestamp, seen_ms), seen_ms, [request])
    return None
