"""What the gate before a contact asks: who is held out, who gets which variant, and when it is too late in the day."""

import hashlib
from collections.abc import Sequence
from datetime import datetime, time, timedelta
from typing import Literal, NamedTuple
from zoneinfo import ZoneInfo

from lendstream.config.policy import Policy
from lendstream.times import NEVER, to_datetime, to_ms


class OpenPeriod(NamedTuple):
    """The time between two stretches of quiet hours."""

    opens_ms: int
    closes_ms: int


def arm_of(applicant_id: str, policy: Policy) -> Literal["contact", "holdout"]:
    """The applicant's arm of the trial, which never changes."""
    return "holdout" if draw(policy.holdout_salt, applicant_id) < policy.holdout else "contact"


def variant_of(applicant_id: str, rule: str, variants: Sequence[str], policy: Policy) -> str | None:
    """The applicant's variant of a rule, which is drawn apart from their arm and from other rules' variants."""
    return variants[int(draw(policy.holdout_salt, "variant", rule, applicant_id) * len(variants))] if variants else None


def draw(*keys: str) -> float:
    """A number from 0 up to 1 that looks random, and is the same for the same keys on every worker."""
    return int.from_bytes(hashlib.sha256("\n".join(keys).encode()).digest()[:6]) / 2**48


def open_period(time_ms: int, quiet_hours: tuple[time, time], zone: ZoneInfo) -> OpenPeriod:
    """When, from this time on, a contact is first allowed, and when the next quiet hours then begin."""
    start, end = quiet_hours
    if start == end:
        return OpenPeriod(time_ms, NEVER)
    now = to_datetime(time_ms).astimezone(zone).time()
    quiet = start <= now < end if start < end else not end <= now < start
    opens_ms = _next(end, time_ms, zone) if quiet else time_ms
    return OpenPeriod(opens_ms, _next(start, opens_ms, zone))


def _next(time_of_day: time, after_ms: int, zone: ZoneInfo) -> int:
    today = to_datetime(after_ms).astimezone(zone).date()
    # When clocks go back, a time of day comes twice.
    moments = (
        datetime.combine(today + timedelta(days), time_of_day.replace(fold=fold), zone)
        for days in (0, 1, 2)
        for fold in (0, 1)
    )
    return next(moment_ms for moment_ms in map(to_ms, moments) if moment_ms > after_ms)
