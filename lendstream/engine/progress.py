"""How far a partition has come. Stored with every change to its state."""

import msgspec

from lendstream.engine import keys
from lendstream.errors import UserError
from lendstream.store import Store
from lendstream.times import NEVER

STATE_FORMAT = 1


class LaneProgress(msgspec.Struct, array_like=True):
    # The first offset not yet processed. From here to `released_to`, only the events still held are unprocessed.
    position: int = 0
    released_to: int = 0
    # Marks and dead letters are dealt with as they are read.
    read_to: int = 0
    # Valid events from `position` on that became dead letters, and must not be judged again after a restart.
    refused: list[int] = msgspec.field(default_factory=list)
    # The replays whose marks this lane has carried, latest last.
    replays: list[str] = msgspec.field(default_factory=list)
    # The open replay's last mark, or None outside a replay.
    marked_until_ms: int | None = None
    marked_at_ms: int = 0


class Progress(msgspec.Struct, array_like=True):
    format: int = STATE_FORMAT
    lanes: dict[str, LaneProgress] = msgspec.field(default_factory=dict)
    # While events are held, they are exactly those from this time on.
    held_from_ms: int = -NEVER
    # The latest time of any replay's mark, when that mark arrived, and how far replays have been processed.
    last_mark_ms: int = -NEVER
    last_mark_at_ms: int = 0
    replayed_until_ms: int = -NEVER
    # The partition's clock, which never goes back.
    clock_ms: int = -NEVER
    # The latest event or mark, and how long after its time it arrived.
    latest_ms: int = -NEVER
    latest_age_ms: int = 0
    # Until this wall time, misplaced messages are expected, so events wait for the other partitions.
    rerouting_until_ms: int = 0
    # The state holds no events from before this time.
    covered_from_ms: int = NEVER
    has_live_events: bool = False
    parked: int = 0


def load_progress(store: Store, partition: int) -> Progress:
    stored = store.get(keys.PROGRESS)
    if stored is None:
        return Progress()
    if (found := msgspec.msgpack.decode(stored)[0]) > STATE_FORMAT:
        raise UserError(
            f"the state of partition {partition} has format {found}, and this version of Lendstream reads up to "
            f"{STATE_FORMAT}. Upgrade Lendstream."
        )
    return msgspec.msgpack.decode(stored, type=Progress)
