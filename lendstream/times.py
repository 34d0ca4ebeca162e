"""Times are UTC epoch milliseconds and durations are milliseconds. These convert at the edges."""

import re
import time
from datetime import UTC, datetime, timedelta
from functools import lru_cache
from typing import Annotated

from pydantic import BeforeValidator, PlainSerializer

SECOND_MS = 1000
MINUTE_MS = 60 * SECOND_MS
HOUR_MS = 60 * MINUTE_MS
DAY_MS = 24 * HOUR_MS
# Beyond any real time, and safe to add a duration to in 64 bits.
NEVER = 2**62

_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)
_MILLISECOND = timedelta(milliseconds=1)
_UNITS_MS = {"d": DAY_MS, "h": HOUR_MS, "m": MINUTE_MS, "s": SECOND_MS}
_MINUTES = [f"T{hour:02d}:{minute:02d}" for hour in range(24) for minute in range(60)]
_SECONDS = [f":{second:02d}" for second in range(60)]
_FRACTIONS = [f".{ms:03d}Z" for ms in range(1000)]
_LONGEST_MS = 36_500 * DAY_MS


def now_ms() -> int:
    return time.time_ns() // 1_000_000


def to_ms(moment: datetime) -> int:
    elapsed = moment - _EPOCH
    return elapsed.days * DAY_MS + elapsed.seconds * SECOND_MS + elapsed.microseconds // 1000


def to_datetime(time_ms: int) -> datetime:
    return _EPOCH + _MILLISECOND * time_ms


def format_time(time_ms: int) -> str:
    """RFC 3339 in UTC, with milliseconds."""
    second = time_ms // 1000
    minute = second // 60
    return f"{_format_day(minute // 1440)}{_MINUTES[minute % 1440]}{_SECONDS[second % 60]}{_FRACTIONS[time_ms % 1000]}"


@lru_cache(maxsize=1024)
def _format_day(day: int) -> str:
    return to_datetime(day * DAY_MS).date().isoformat()


def parse_duration(text: object) -> int:
    match = re.fullmatch(r"([0-9]{1,12})([smhd])", text) if isinstance(text, str) else None
    if not match or (duration_ms := int(match[1]) * _UNITS_MS[match[2]]) > _LONGEST_MS:
        raise ValueError(f'expected a whole number and s, m, h or d, such as "7d", up to 100 years; found {text!r}')
    return duration_ms


def format_duration(duration_ms: int) -> str:
    unit = next(unit for unit, size in _UNITS_MS.items() if duration_ms % size == 0)
    return f"{duration_ms // _UNITS_MS[unit]}{unit}"


def describe_seconds(seconds: float) -> str:
    """A length of time in the largest unit that it has two of, such as "36 hours" or "2.5 days"."""
    units = {"days": DAY_MS, "hours": HOUR_MS, "minutes": MINUTE_MS, "seconds": SECOND_MS}
    unit = next((unit for unit, size_ms in units.items() if seconds * SECOND_MS >= 2 * size_ms), "seconds")
    count = seconds * SECOND_MS / units[unit]
    return f"{count:,.0f} {unit}" if count >= 100 else f"{count:.3g} {unit}"


Duration = Annotated[int, BeforeValidator(parse_duration), PlainSerializer(format_duration)]
"""Milliseconds in Python, text such as "7d" in files."""
