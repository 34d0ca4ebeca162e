"""The records in a partition's store.

Most are stored by position, which keeps them small. A new field goes last and has a default; any other change needs a
migration. Either takes a new `STATE_FORMAT`.
"""

import secrets

import msgspec
from msgspec import field

from lendstream.engine.messages import Message
from lendstream.engine.time.timers import NO_TIMER
from lendstream.engine.time.watermark import START_OF_TIME, Clock
from lendstream.events.control import SILENT, Mode
from lendstream.events.values import Value
from lendstream.features.online.window_store import WindowState

STATE_FORMAT = 2


class InputProgress(msgspec.Struct, array_like=True):
    """How far one source topic has been read."""

    # The first offset not yet processed. From here to `released_to`, only the events still held are unprocessed.
    position: int = 0
    released_to: int = 0
    # Marks and dead letters before this offset have been dealt with.
    read_to: int = 0
    # Records from `position` on that became dead letters, and must not be judged again after a restart.
    refused: list[int] = field(default_factory=list)
    # The last mark: its replay, whether that is still under way, its event time, and its Kafka timestamp.
    replay: int = 0
    in_replay: bool = False
    marked_ms: int = START_OF_TIME
    marked_at_ms: int = 0


class Progress(msgspec.Struct, array_like=True):
    """How far the partition has come. It is written with every change to the state."""

    format: int = STATE_FORMAT
    inputs: dict[str, InputProgress] = field(default_factory=dict)
    # While events are held, they are exactly those from this time on.
    held_from_ms: int = START_OF_TIME
    # The latest time of any replay's mark, and when that mark arrived.
    last_mark_ms: int = START_OF_TIME
    last_mark_at_ms: int = 0
    clock: Clock = field(default_factory=Clock)
    # Until this wall time, some producer is taken to be writing to the wrong partitions.
    forwarding_until_ms: int = 0
    parked: int = 0


class Upkeep(msgspec.Struct):
    """Facts and unfinished work that seldom change."""

    salt: bytes = field(default_factory=lambda: secrets.token_bytes(16))
    # Every kind of entity that has ever been kept. Erasure looks in all of them.
    entity_kinds: list[str] = field(default_factory=list)
    # Where the pass over all entities goes on, while there is one; see `EntityStage._sweep`.
    sweep_from: bytes | None = None
    # Whether that pass may still move events to other partitions.
    sweep_moves: bool = False
    # Messages that a migration found on their way. The next step sends them.
    outbox: list[Message] = field(default_factory=list)


class Journey(msgspec.Struct, array_like=True, gc=False):
    """The actions that lead up to one application."""

    application_id: str
    last_ms: int
    step: int = 0
    # The drop-off model's own record of the steps so far.
    memory: bytes = b""
    # Kept after submission, so that later activity does not start the journey again.
    submitted: bool = False
    # How the last action came. SILENT also after submission or abandonment: nothing then waits for a stall.
    mode: Mode = SILENT
    # The rules that have fired for it.
    fired: tuple[str, ...] = ()
    wake_ms: int = NO_TIMER
    # When its last live action arrived.
    arrived_ms: int = 0
    # The rest sums the journey up for rules and the return model. One begun under format 1 has no `first_ms`.
    first_ms: int | None = None
    last_action: str | None = None
    p_dropoff: float | None = None
    pauses: int = 0
    steps_before_visit: int = 0
    # The `stalled` rules that have been considered in its present silence.
    considered: tuple[str, ...] = ()
    # The latest value of each attribute that rules read.
    fields: dict[str, Value] | None = None


class Person(msgspec.Struct, array_like=True, gc=False):
    """An applicant. The record is rewritten at each of their events, so it holds only what most events touch."""

    windows: WindowState
    erased_until_ms: int = START_OF_TIME
    latest_ms: int = START_OF_TIME
    # When `windows` next has something to expire. `NO_TIMER` while it is empty.
    wake_ms: int = NO_TIMER
    # The journey of the latest action. Any others are stored under keys of their own.
    journey: Journey | None = None
    other_journeys: int = 0

    @property
    def is_empty(self) -> bool:
        return self.wake_ms == NO_TIMER and self.journey is None and not self.other_journeys


class Submission(msgspec.Struct, array_like=True, gc=False):
    """What is known of one application's versions and outcomes. It holds a hash of the fields, not the fields."""

    # The earliest and the latest of its versions and outcomes.
    first_ms: int
    last_ms: int = START_OF_TIME
    # The standing version. The revision is 0 while only outcomes are known.
    revision: int = 0
    time_ms: int = START_OF_TIME
    fingerprint: bytes = b""
    scored: bool = False
    decided: bool = False
    # Hashes of the keys of the entities that count it already.
    counted_by: list[int] = field(default_factory=list)
    # It was submitted before this record began, so its own events cannot be told from the applicant's others.
    has_unknown_past: bool = False
    wake_ms: int = NO_TIMER


class Entity(msgspec.Struct, array_like=True, gc=False):
    """A device, a phone or the like, which several applicants may share."""

    windows: WindowState
    wake_ms: int = NO_TIMER
    # The latest live application whose features were read here: its time, and a hash of its applicant's id.
    answered_ms: int = START_OF_TIME
    answered_for: int = 0


class Pending(msgspec.Struct, array_like=True, gc=False):
    """A version of an application on its way to a score. It is stored, or parked, only if it must wait for answers."""

    applicant_id: str
    application_id: str
    event_id: str
    time_ms: int
    # As they were sent.
    attributes: dict[str, Value]
    mode: Mode
    arrived_ms: int
    # The features so far, and the key of the `Plan` that names them.
    plan: str = ""
    values: dict[str, Value] = field(default_factory=dict)
    # The kinds of entity whose answers it waits for.
    unanswered: list[str] = field(default_factory=list)
    # The wall time at which it stops waiting. A replay or a backlog waits as long as it takes.
    deadline_ms: int = NO_TIMER
    revision: int = 1
    # The earliest of the application's own versions and outcomes, if any came before this one.
    own_since_ms: int | None = None
    incomplete: list[str] = field(default_factory=list)
    has_unknown_past: bool = False
    decided: bool = False
    keyless: bool = False
