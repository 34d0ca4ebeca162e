"""An applicant's stored record. It is rewritten at each of their events, so it holds only what most events touch."""

import msgspec

from lendstream.engine.arrivals import SILENT
from lendstream.features.online.window_store import WindowState
from lendstream.times import NEVER


class Journey(msgspec.Struct, array_like=True, gc=False):
    application_id: str
    last_ms: int
    step: int = 0
    # The drop-off model's own record of the steps so far.
    memory: bytes = b""
    # Kept after submission, so that later activity does not start the journey again.
    submitted: bool = False
    # How the last action came. SILENT also after submission or abandonment: nothing then waits for a stall.
    mode: int = SILENT
    fired: tuple[str, ...] = ()
    wake_ms: int = NEVER


class Person(msgspec.Struct, array_like=True, gc=False):
    tape: WindowState
    erased_until_ms: int = -NEVER
    latest_ms: int = -NEVER
    # When the tape next has something to expire. NEVER while it is empty.
    wake_ms: int = NEVER
    # The journey of the latest action. Any others are stored under keys of their own.
    journey: Journey | None = None
    other_journeys: int = 0

    @property
    def is_empty(self) -> bool:
        return self.wake_ms == NEVER and self.journey is None and not self.other_journeys
