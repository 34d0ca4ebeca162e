"""Brings a partition's state from format 1 to format 2, in the transaction of its first step.

People, journeys, contacts, entities and their windows are read as they are: format 2 only adds fields at their ends.
What changed is the records of progress and of the deployment, the messages between partitions, the hashes of erased
ids, and the keys of entities, which now ignore letter case and the type of a number. Entities may be many and may
change partition, so `EntityStage` moves them a few at a time.
"""

from collections.abc import Iterable, Iterator
from contextlib import suppress

import msgspec
from msgspec import Struct, field
from msgspec.structs import replace

from lendstream.config import ServingConfig
from lendstream.engine.coverage import FIRST_EVENTS, LateStart, StoredCoverage
from lendstream.engine.deployment import BundleRef, Deployment, Pause, PauseCommand, encode_settings
from lendstream.engine.messages import CoverageUpdate, EntityRow, Forget, Forwarded, LiveEvent, Message
from lendstream.engine.recording import Input
from lendstream.engine.state import keys
from lendstream.engine.state.records import STATE_FORMAT, InputProgress, Progress, Upkeep
from lendstream.engine.state.table import encode
from lendstream.engine.time.watermark import END_OF_TIME, START_OF_TIME, Clock
from lendstream.errors import check_format
from lendstream.events.control import Mode, Span
from lendstream.events.topics import APPLICANTS
from lendstream.events.values import Value
from lendstream.features.fields import entity_key, shorten
from lendstream.store import Store
from lendstream.times import NEVER

RELEASED_ROSTER_KEY, RELEASED_ERASED = b"r", b"x"
_REROUTED, _TIMEOUTS = b"qr", b"qw"


class _Input(Struct, array_like=True):
    position: int
    released_to: int
    read_to: int
    refused: list[int]


class _Progress(Struct, array_like=True):
    format: int
    inputs: dict[str, _Input]
    held_from_ms: int
    last_mark_ms: int
    last_mark_at_ms: int
    replayed_until_ms: int
    clock_ms: int
    latest_ms: int
    latest_age_ms: int
    rerouting_until_ms: int
    covered_from_ms: int
    has_live_events: bool
    parked: int


class _Seat(Struct, array_like=True):
    version: str
    definitions: bytes


class _Roster(Struct, array_like=True):
    launched: str
    serving: _Seat
    previous: _Seat | None
    challenger: _Seat | None
    paused: bool
    late_starts: list[tuple[Input, int]]


class _Rerouted(Struct, array_like=True, tag=1):
    time_ms: int
    mode: Mode
    after_ms: int
    topic: str
    partition: int
    offset: int
    timestamp: int
    value: bytes


class _Ids(Struct):
    applicant_id: str
    event_id: str


class _Tagged(Struct, array_like=True):
    tag: int


class _Pending(Struct, array_like=True):
    """The fields of a parked application that stay. Without the rest, it asks for its features again."""

    applicant_id: str
    application_id: str
    event_id: str
    time_ms: int
    attributes: dict[str, bool | int | float | str | None] = field(default_factory=dict)
    mode: int = 0
    arrived_ms: int = 0


def migrate(store: Store, partition: int) -> None:
    """Does nothing to an empty or a current state, and refuses a newer one."""
    stored = store.get(keys.PROGRESS)
    if stored is None or (found := msgspec.msgpack.decode(stored, type=_Tagged).tag) == STATE_FORMAT:
        return
    check_format(f"the state of partition {partition}", found, STATE_FORMAT)
    old = msgspec.msgpack.decode(stored, type=_Progress)
    roster = _read_roster(store.get(RELEASED_ROSTER_KEY) or b"")
    # Number 0 gives way to any deployment on the control topic. Until then it says what the windows have kept.
    deployment = replace(_as_deployment(roster, ServingConfig(), roster.paused), number=0)
    upkeep = Upkeep(entity_kinds=list(deployment.recording.others), sweep_from=keys.ENTITY, sweep_moves=True)
    coverage = _coverage(old, roster, upkeep.outbox)
    for key, value in _take(store, RELEASED_ERASED):
        store.put(keys.salted(key[len(RELEASED_ERASED) :], upkeep.salt), value)
    waiting = [*_take(store, _REROUTED), *_take(store, keys.ENTITY_REQUESTS)]
    upkeep.outbox += _converted(value for _, value in waiting)
    _take(store, _TIMEOUTS)
    for key, value in _take(store, keys.PARKED):
        store.put(key, encode(msgspec.msgpack.decode(value, type=_Pending)))
    store.delete(RELEASED_ROSTER_KEY)
    store.put(keys.DEPLOYMENT, encode(deployment))
    store.put(keys.COVERAGE, encode(coverage))
    store.put(keys.UPKEEP, encode(upkeep))
    store.put(keys.PROGRESS, encode(_progress(old)))


def released_deployment(roster: bytes, config: ServingConfig, commands: Iterable[bytes]) -> Deployment:
    """The first deployment of a prefix whose state has format 1.

    Of the control topic's `commands`, the last pause or resume counts, even if no worker had read it. Other commands
    that no worker had read had yet to be checked, and are dropped.
    """
    stored = _read_roster(roster)
    paused = stored.paused
    for message in commands:
        with suppress(ValueError, RecursionError):
            paused = msgspec.json.decode(message, type=PauseCommand).paused
    return _as_deployment(stored, config, paused)


def released_launch(roster: bytes) -> str:
    """The version of the bundle that the workers were last started with."""
    return _read_roster(roster).launched


def released_messages(body: msgspec.Raw) -> list[Message]:
    """The messages in a format 1 record of the exchange topic."""
    return list(_converted(msgspec.msgpack.decode(body, type=list[msgspec.Raw])))


def released_entity_key(by: str, value: Value) -> bytes | None:
    """The format 1 key of an entity, under which its events are until a worker has moved them."""
    if value is None:
        return None
    if isinstance(value, bool):
        return keys.entity(by, b"true" if value else b"false")
    return keys.entity(by, (f"s{shorten(value)}" if isinstance(value, str) else f"n{value + 0.0!r}").encode())


def current_entity_key(key: bytes) -> bytes | None:
    """The format 2 key of an entity, from its key in either format. None if its id is a placeholder."""
    parts = keys.split(key)
    kind, text = parts.rest[:1], parts.rest[1:].decode()
    current = entity_key(text if kind == b"s" else float(text) if kind == b"n" else None)
    return None if current is None else keys.entity(parts.first, current)


def _converted(messages: Iterable[bytes | msgspec.Raw]) -> Iterator[Message]:
    """Queries, answers and reports are left out, since parked applications ask again."""
    for message in messages:
        tag = msgspec.msgpack.decode(message, type=_Tagged).tag
        if tag == _Rerouted.__struct_config__.tag:
            old = msgspec.msgpack.decode(message, type=_Rerouted)
            ids = msgspec.json.decode(old.value, type=_Ids)
            place = old.topic, old.partition, old.offset
            yield Forwarded(
                ids.applicant_id, old.time_ms, ids.event_id, old.mode, *place, old.timestamp, None, old.value
            )
        elif tag in (EntityRow.__struct_config__.tag, Forget.__struct_config__.tag):
            for_entity = msgspec.msgpack.decode(message, type=EntityRow | Forget)
            if entity := current_entity_key(for_entity.entity):
                yield replace(for_entity, entity=entity)


def _read_roster(stored: bytes) -> _Roster:
    return msgspec.msgpack.decode(stored, type=_Roster)


def _as_deployment(roster: _Roster, config: ServingConfig, paused: bool) -> Deployment:
    previous, challenger = (
        BundleRef(seat.version, seat.definitions.decode()) if seat else None
        for seat in (roster.previous, roster.challenger)
    )
    return Deployment(
        champion=BundleRef(roster.serving.version, roster.serving.definitions.decode()),
        previous=previous,
        challenger=challenger,
        settings=encode_settings(config),
        pauses=(Pause(0),) if paused else (),
    )


def _progress(old: _Progress) -> Progress:
    """A replay that was still open counts as ended."""
    inputs = {
        topic: InputProgress(each.position, each.released_to, each.read_to, each.refused, marked_ms=old.last_mark_ms)
        for topic, each in old.inputs.items()
    }
    clock = Clock(old.clock_ms, old.replayed_until_ms, old.latest_ms, old.latest_age_ms)
    return Progress(
        STATE_FORMAT,
        inputs,
        old.held_from_ms,
        old.last_mark_ms,
        old.last_mark_at_ms,
        clock,
        old.rerouting_until_ms,
        old.parked,
    )


def _coverage(old: _Progress, roster: _Roster, outbox: list[Message]) -> StoredCoverage:
    """Format 1 had one start of coverage for all topics. A live partition tells the quiet ones since when it is."""
    coverage = StoredCoverage(late_starts=[LateStart(each, from_ms) for each, from_ms in roster.late_starts])
    if old.covered_from_ms == NEVER:
        return coverage
    for name, topic in coverage.topics.items():
        topic.replayed = [Span(old.covered_from_ms, END_OF_TIME if old.has_live_events else old.last_mark_ms)]
        if name == APPLICANTS:
            continue
        topic.lost_here = [Span(START_OF_TIME, old.covered_from_ms)]
        if old.has_live_events:
            live_from_ms = max(old.covered_from_ms, min(old.last_mark_at_ms, old.latest_ms))
            outbox.append(CoverageUpdate(name, (LiveEvent(live_from_ms, live_from_ms),) * FIRST_EVENTS))
    return coverage


def _take(store: Store, prefix: bytes) -> list[tuple[bytes, bytes]]:
    """Removes and returns every entry whose key starts so."""
    entries = store.scan(prefix, prefix[:-1] + bytes([prefix[-1] + 1]), NEVER)
    for key, _ in entries:
        store.delete(key)
    return entries
