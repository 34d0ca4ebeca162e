"""The entity stage: keeps the windows of devices, phones and the like, and answers queries on them.

Events join an entity's windows in any order. A query waits until every partition has sent what precedes it.
"""

from collections.abc import Collection, Iterable, Mapping
from itertools import islice
from typing import Any
from zlib import crc32

import msgspec

from lendstream.config.features import APPLICANT, encode_features
from lendstream.engine.messages import Answer, EntityRow, Forget, Query
from lendstream.engine.migration import current_entity_key
from lendstream.engine.plan import Plan, window_store_for
from lendstream.engine.recording import Recording
from lendstream.engine.shuffle import Shuffle
from lendstream.engine.state import keys
from lendstream.engine.state.partition_state import PartitionState
from lendstream.engine.state.records import Entity, Pending
from lendstream.engine.state.table import encode
from lendstream.engine.time.merge import Arrival
from lendstream.engine.time.timers import MOST_PER_STEP, NO_TIMER
from lendstream.engine.time.watermark import START_OF_TIME, TRUSTED_FOR_MS, Watermark
from lendstream.events.control import LIVE, REPLAY_LEASE_MS, Mode
from lendstream.events.topics import APPLICATIONS
from lendstream.events.values import Value, lookup
from lendstream.features.fields import entity_key
from lendstream.features.online.window_store import OwnEvents, WindowState, WindowStore
from lendstream.times import HOUR_MS, SECOND_MS

SWEPT_PER_STEP = 1000
# Among this many events, one that an application missed by a moment makes no difference worth a referral.
_BUSY_ENTITY_EVENTS = 100
_MOST_OWED = 300
_NO_FEATURES = encode_features({})
_decode_request = msgspec.msgpack.Decoder(Query | Forget).decode


def entity_named(attributes: Mapping[str, Value], by: str) -> bytes | None:
    """The key of the entity of that kind that the attributes name. A placeholder names none."""
    value = entity_key(lookup(attributes, by))
    return None if value is None else keys.entity(by, value)


def entities_touched(own_rows: Iterable[dict[str, Any]], kinds: Collection[str]) -> list[bytes]:
    """The keys of the entities that hold some of an applicant's events, from the export of their own windows."""
    return sorted({entity for row in own_rows for by in kinds if (entity := entity_named(row["fields"], by))})


def entities_owed(held: Iterable[Arrival], recording: Recording) -> list[int] | None:
    """Hashes of the entities that these events will be sent to. None if they are many, or an erasure hides them."""
    owed: set[int] = set()
    for arrival in held:
        if arrival.topic in recording.shared_topics:
            named = (entity_named(arrival.event.attributes or {}, by) for by in recording.others)
            owed.update(map(crc32, filter(None, named)))
        if arrival.event.erase or len(owed) > _MOST_OWED:
            return None
    return sorted(owed)


def newer_than(mode: Mode, arrived_ms: int, now_ms: int) -> int:
    """The wall time after which a watermark must have been true, to vouch for what precedes an event.

    Marks vouch for a replayed event. Only if they stop does it go by the other partitions' being caught up.
    """
    return min(arrived_ms, now_ms - TRUSTED_FOR_MS) if mode is LIVE else arrived_ms + REPLAY_LEASE_MS


def own_events(asker: Pending | Query) -> OwnEvents | None:
    """What an application's windows must leave out, if anything."""
    since_ms = asker.own_since_ms
    return None if since_ms is None else OwnEvents(asker.applicant_id, asker.application_id, since_ms)


class EntityStage:
    def __init__(self, partition: int, state: PartitionState, plan: Plan, shuffle: Shuffle) -> None:
        self._state, self._plan, self._shuffle, self._inbox = state, plan, shuffle, shuffle.inboxes[partition]
        self._entities, self._requests, self._expiry = state.entities, state.entity_requests, state.entity_expiry
        # Wall times: the last look at what has expired, and the last time that others' clocks were asked for that.
        self._expired_at_ms = self._asked_at_ms = START_OF_TIME

    def run(self, now_ms: int) -> bool:
        """Takes in the partition's messages and sends the answers that are due. Returns whether work is left over."""
        messages = self._inbox.for_entities
        most, has_more = MOST_PER_STEP + len(messages), False
        self._inbox.for_entities = []
        requests = self._take(messages) if messages else []
        if requests or self._requests.next_due_ms != NO_TIMER:
            has_more = self._serve_requests(requests, most)
        if self._state.upkeep.sweep_from is not None:
            self._sweep(self._state.upkeep.sweep_from)
            has_more = True
        if self._expiry.next_due_ms != NO_TIMER and (messages or abs(now_ms - self._expired_at_ms) >= SECOND_MS):
            self._expire_due(most, now_ms)
        return has_more

    def _take(self, messages: list[EntityRow | Query | Forget]) -> list[Query | Forget]:
        """Appends the events, and returns the requests in the order of their queue."""
        rows = [message for message in messages if isinstance(message, EntityRow)]
        self._entities.prefetch({row.entity for row in rows})
        for row in rows:
            self._append(row)
        requests = [message for message in messages if not isinstance(message, EntityRow)]
        return sorted(requests, key=lambda request: (request.time_ms, _name_of(request)))

    def _serve_requests(self, new: list[Query | Forget], most: int) -> bool:
        """Serves those that every partition has passed, in order. A new one is stored only if it must wait."""
        watermark = Watermark.lowest([report.applied for report in self._inbox.reports])
        for request in new:
            if not (request.time_ms < self._requests.next_due_ms and self._try_to_serve(request, watermark)):
                self._requests.add(request.time_ms, _name_of(request), encode(request))
        for _ in range(most):
            if (timer := self._requests.first()) is None:
                return False
            if not self._try_to_serve(_decode_request(timer.payload), watermark):
                self._shuffle.ask_for_reports()
                return False
            self._requests.remove_first()
        return True

    def _try_to_serve(self, request: Query | Forget, watermark: Watermark) -> bool:
        is_replayed = request.mode is not LIVE
        if not (watermark.caught_up or is_replayed) and request.entity.startswith(keys.ENTITY):
            entity_hash = crc32(request.entity)
            watermark = Watermark.lowest([report.applied_for(entity_hash) for report in self._inbox.reports])
        if not watermark.has_passed(request.time_ms, replayed=is_replayed, newer_than_ms=request.newer_than_ms):
            return False
        if isinstance(request, Forget):
            self._forget(request)
        else:
            self._answer(request)
        return True

    def _windows_of(self, key: bytes) -> WindowStore:
        """The sender of an event may be on a deployment with a kind of entity that this one lacks."""
        by = keys.split(key).first
        return self._plan.recording.others.get(by) or window_store_for(_NO_FEATURES, by)

    def _memory_ms(self, key: bytes) -> int:
        return self._plan.recording.window_of(keys.split(key).first) + self._plan.settings.max_lateness_ms

    def _append(self, row: EntityRow) -> None:
        key = row.entity
        if (entity := self._entities.get(key)) is None:
            self._entities.put(key, entity := Entity(WindowState()))
        if (due_ms := row.time_ms + self._memory_ms(key) + 1) < entity.wake_ms:
            entity.wake_ms = self._expiry.move(key, entity.wake_ms, due_ms)
        self._windows_of(key).append(entity.windows, key, self._state.store, row.event_id, row.entry)

    def _answer(self, query: Query) -> None:
        state, key = self._state, query.entity
        by = APPLICANT if key.startswith(keys.PERSON) else keys.split(key).first
        windows = window_store_for(query.definitions, by)
        features = windows.features
        incomplete = state.coverage.incomplete(features, query.time_ms)
        if by == APPLICANT:
            person = state.people.get(key)
            # After an erasure, the values that were read when the application came must do.
            held = person.windows if person and person.erased_until_ms < query.time_ms else None
            if state.progress.clock.time_ms - query.time_ms > self._plan.settings.max_lateness_ms:
                # It has waited for so long that its windows may have begun to expire.
                held, incomplete = None, list(features)
        else:
            entity = self._entities.get(key)
            held = entity.windows if entity else WindowState()
            if entity and _was_overtaken(query, entity):
                incomplete += [name for name, feature in features.items() if feature.on == APPLICATIONS]
        values: dict[str, Value] = {}
        if held is not None:
            (read,) = windows.read([windows.view(held, key, state.store, query.time_ms, own_events(query))])
            values, incomplete = dict(read), [*incomplete, *read.doubtful]
        parked = keys.parked(query.applicant_id, query.event_id)
        self._shuffle.send(query.reply_to, Answer(parked, query.plan, by, values, incomplete))

    def _forget(self, request: Forget) -> None:
        key, store = request.entity, self._state.store
        if entity := self._entities.get(key):
            self._windows_of(key).erase(entity.windows, key, store, request.applicant_id, request.time_ms)
            if entity.answered_for == crc32(request.applicant_id.encode()):
                entity.answered_for = 0
            if entity.windows == WindowState():
                self._delete(key, entity)
            store.put(keys.LAST_ERASURE, encode(request.time_ms))

    def _delete(self, key: bytes, entity: Entity) -> None:
        self._windows_of(key).erase(entity.windows, key, self._state.store)
        self._expiry.move(key, entity.wake_ms, NO_TIMER)
        self._entities.delete(key)

    def _expire_due(self, most: int, now_ms: int) -> None:
        """An entity's events expire by the slowest partition's clock, since that one may still ask about them."""
        self._expired_at_ms, reports = now_ms, self._inbox.reports
        clocks_ms = [min(report.clock_ms, report.applied.time_ms) for report in reports]
        if self._expiry.next_due_ms >= max(clocks_ms):
            return
        lowest = Watermark.lowest([report.applied for report in reports])
        if lowest.caught_up and lowest.as_of_ms > now_ms - TRUSTED_FOR_MS:
            # A live partition that has had no event has no clock, and holds nobody back. A replay gives all a clock.
            has_replay = any(report.applied.replayed_ms != START_OF_TIME for report in reports)
            clocks_ms = [clock_ms for clock_ms in clocks_ms if clock_ms != START_OF_TIME or has_replay]
        for timer in islice(self._expiry.take_before(min(*clocks_ms, self._requests.next_due_ms)), most):
            self._expire(timer.name, timer.due_ms)
        if self._expiry.next_due_ms < max(clocks_ms) and abs(now_ms - self._asked_at_ms) >= HOUR_MS:
            self._asked_at_ms = now_ms
            self._shuffle.ask_for_reports()

    def _expire(self, key: bytes, due_ms: int) -> None:
        entity, memory_ms = self._entities.get(key), self._memory_ms(key)
        assert entity is not None, "an entity's timer is cancelled with it"
        next_ms = self._windows_of(key).expire(entity.windows, key, self._state.store, due_ms - memory_ms)
        if next_ms is None:
            self._entities.delete(key)
        else:
            entity.wake_ms = self._expiry.move(key, NO_TIMER, max(next_ms + memory_ms, due_ms) + 1)

    def _sweep(self, start: bytes) -> None:
        """Brings the next entities in line with a new deployment or state format.

        An entity must never outlast its people's own windows, which are how an erasure finds it.
        """
        upkeep, store = self._state.upkeep, self._state.store
        found = [key for key, _ in store.scan(start, keys.ENTITY + b"\xff", SWEPT_PER_STEP + 1)]
        upkeep.sweep_from = found.pop() if len(found) > SWEPT_PER_STEP else None
        for key in found:
            if (entity := self._entities.get(key)) is None:
                continue
            by, entries = keys.split(key).first, self._windows_of(key).entries(entity.windows, key, store)
            new_key = current_entity_key(key) if upkeep.sweep_moves else key
            if new_key == key and by in self._plan.recording.others:
                due_ms = entries[0].time_ms + self._memory_ms(key) + 1
                entity.wake_ms = self._expiry.move(key, entity.wake_ms, min(entity.wake_ms, due_ms))
                continue
            self._delete(key, entity)
            if new_key and by in self._plan.recording.others:
                for entry in entries:
                    self._shuffle.send_to_owner(EntityRow(new_key, entry.time_ms, entry.event_id, encode(entry)))
        upkeep.sweep_moves &= upkeep.sweep_from is not None


def _name_of(request: Query | Forget) -> bytes:
    kind = b"f" if isinstance(request, Forget) else b"q"
    return b"\0".join((request.event_id.encode(), keys.person(request.applicant_id), request.entity, kind))


def _was_overtaken(query: Query, entity: Entity) -> bool:
    """Whether another person's application, dated no earlier, has been answered. Notes this one otherwise.

    Workers do not wait for each other, so the earlier of two applications from one device can be read second. Neither
    then counts the other, and the second must not pass for the device's first.
    """
    if query.mode is not LIVE:
        return False
    applicant = crc32(query.applicant_id.encode())
    if query.time_ms > entity.answered_ms:
        entity.answered_ms, entity.answered_for = query.time_ms, applicant
        return False
    is_busy = entity.windows.archived or entity.windows.entries >= _BUSY_ENTITY_EVENTS
    return applicant != entity.answered_for and not is_busy
