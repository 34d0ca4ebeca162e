"""A decoded event on its way through the engine."""

from collections.abc import Sequence
from typing import Final

from lendstream.engine.ports import Record
from lendstream.events.control import REPLAYED_HEADER, WARM_HEADER
from lendstream.events.decoding import Event

# How an event came. A silent one changes state, but emits nothing and starts no timer.
LIVE: Final = 0
REPLAYED: Final = 1
SILENT: Final = 2

# Time, event id, topic, partition, offset, mode, event, record. A plain tuple, which sorts into the engine's order.
Arrival = tuple[int, str, str, int, int, int, Event, Record]


def mode_of(headers: Sequence[tuple[str, bytes | None]]) -> int:
    return REPLAYED if REPLAYED_HEADER in headers else SILENT if WARM_HEADER in headers else LIVE
