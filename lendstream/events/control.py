"""Messages that steer the engine: a replay's progress marks and operators' commands."""

from collections.abc import Sequence
from typing import Literal

import msgspec

from lendstream.events.inputs import EpochMs
from lendstream.times import SECOND_MS

# Workers end a replay whose marks stop for this long, so a killed publisher leaves nobody waiting.
REPLAY_LEASE_MS = 30 * SECOND_MS

# One of these Kafka headers is on every replayed event, so live traffic is never mistaken for history, or the reverse.
REPLAYED_HEADER = ("lendstream-replay", b"scored")
WARM_HEADER = ("lendstream-replay", b"warm")
# On a replay's progress marks, which share the input topics but are not events.
MARK_HEADER = ("lendstream-replay", b"mark")


def is_live(headers: Sequence[tuple[str, bytes]]) -> bool:
    """Whether a record with these headers is live traffic, and no part of a replay."""
    return REPLAYED_HEADER not in headers and WARM_HEADER not in headers


class Mark(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """Written into every partition of every input topic: all the replay's events before `until` precede it.

    An opening mark's `until` is where the history starts, and a closing mark's is just past its end.
    """

    mark: Literal["open", "progress", "close"]
    replay: str
    until: EpochMs
    warm: bool = False


class Pause(msgspec.Struct, frozen=True, tag_field="command", tag="pause"):
    """Suppresses every contact, or lets contacts go on."""

    paused: bool


class Promote(msgspec.Struct, frozen=True, tag_field="command", tag="promote"):
    """Scores with another bundle from now on."""

    bundle: str
    accept_incomplete: bool = False


class Rollback(msgspec.Struct, frozen=True, tag_field="command", tag="rollback"):
    """Goes back to the bundle that served before this one."""


class Shadow(msgspec.Struct, frozen=True, tag_field="command", tag="shadow"):
    """Also scores applications with a challenger, on its own topic. None stops that."""

    bundle: str | None


Command = Pause | Promote | Rollback | Shadow
