"""The records of the `deliveries` topic. They are keyed by the intervention's id, and hold no personal data."""

from typing import Literal

import msgspec

from lendstream.times import format_time, now_ms


class Receipt(msgspec.Struct, frozen=True, omit_defaults=True):
    """How a delivery ended or, if `resubmitted`, an operator's request to try a failed one again."""

    id: str
    status: Literal["delivered", "skipped", "failed", "resubmitted"]
    reason: str | None
    attempts: int
    time: str = msgspec.field(default_factory=lambda: format_time(now_ms()))
    # Where a resubmitted intervention is. It is not published again, or every other reader would count it twice.
    partition: int | None = None
    offset: int | None = None
