"""Quiet hours on a person's own clock."""

from datetime import datetime, time, timedelta
from zoneinfo import ZoneInfo

from lendstream.times import NEVER, to_datetime, to_ms


def open_period(time_ms: int, quiet_hours: tuple[time, time], zone: ZoneInfo) -> tuple[int, int]:
    """When, from this time on, a contact is first allowed, and when the next quiet hours then begin."""
    start, end = quiet_hours
    if start == end:
        return time_ms, NEVER
    now = to_datetime(time_ms).astimezone(zone).time()
    quiet = start <= now < end if start < end else not end <= now < start
    opens_ms = _next(end, time_ms, zone) if quiet else time_ms
    return opens_ms, _next(start, opens_ms, zone)


def _next(time_of_day: time, after_ms: int, zone: ZoneInfo) -> int:
    today = to_datetime(after_ms).astimezone(zone).date()
    # When clocks go back, a time of day comes twice.
    moments = (
        datetime.combine(today + timedelta(days), time_of_day.replace(fold=fold), zone)
        for days in (0, 1, 2)
        for fold in (0, 1)
    )
    return next(moment_ms for moment_ms in map(to_ms, moments) if moment_ms > after_ms)
