"""The time that a simulated history covers."""

from dataclasses import dataclass

from lendstream.times import DAY_MS

DEFAULT_DAYS = 730
# 2025-12-31T00:00:00Z. Fixed, so that a seed gives the same history on any day.
DEFAULT_END_MS = 1_767_139_200_000


@dataclass(frozen=True)
class Period:
    """The days in which people start to apply. Their accounts are active for some weeks before."""

    days: int
    end_ms: int
    steady: bool

    @property
    def start_ms(self) -> int:
        return self.end_ms - self.days * DAY_MS

    @property
    def policy_change_ms(self) -> int | None:
        return None if self.steady else (self.start_ms + self.end_ms) // 2
