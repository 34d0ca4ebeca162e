"""The policy's rules on interventions: which fire, who is held out, and when it is too late in the day."""

import hashlib
from collections.abc import Collection, Iterator, Mapping
from datetime import datetime, time, timedelta
from typing import Literal, NamedTuple
from zoneinfo import ZoneInfo

from lendstream.config.policy import DropoffRiskRule, Policy, ReviewRule, StalledRule, UndrawnRule
from lendstream.events import AttributeValue
from lendstream.times import NEVER, to_datetime, to_ms


class Firing(NamedTuple):
    rule: str
    reason: str


class OpenPeriod(NamedTuple):
    """The time between two stretches of quiet hours."""

    opens_ms: int
    closes_ms: int


class Triggers:
    """The rules, sorted by their trigger."""

    def __init__(self, policy: Policy) -> None:
        rules = policy.rules.items()
        self.dropoff_risk = {name: rule for name, rule in rules if isinstance(rule, DropoffRiskRule)}
        self.stalled = {name: rule for name, rule in rules if isinstance(rule, StalledRule)}
        self.undrawn = {name: rule for name, rule in rules if isinstance(rule, UndrawnRule)}
        self.review = {name: rule for name, rule in rules if isinstance(rule, ReviewRule)}
        self.least_dropoff_risk = min((rule.fires_from for rule in self.dropoff_risk.values()), default=2.0)

    def on_dropoff_score(self, step: int, p_dropoff: float, fired: Collection[str]) -> Iterator[Firing]:
        for name, rule in self.dropoff_risk.items():
            if name not in fired and step >= rule.from_step and p_dropoff >= rule.fires_from:
                yield Firing(name, f"drop-off risk of {p_dropoff:.0%} after action {step}")

    def on_credit_score(self, p_default: float | None, features: Mapping[str, AttributeValue]) -> Iterator[Firing]:
        for name, rule in self.review.items():
            reasons = (
                [f"default risk of {p_default:.0%}"] if p_default is not None and p_default >= rule.fires_from else []
            )
            for feature, limit in rule.limits.items():
                if isinstance(value := features[feature], int | float) and value > limit:
                    reasons.append(f"{feature} is {value:.15g}, above {limit:.15g}")
            if reasons:
                yield Firing(name, "; ".join(reasons))

    def unlikely_to_draw(self, p_draw: float | None) -> list[str]:
        return [name for name, rule in self.undrawn.items() if p_draw is not None and 1 - p_draw >= rule.fires_from]


def arm_of(applicant_id: str, policy: Policy) -> Literal["contact", "holdout"]:
    """The applicant's arm of the trial, which never changes."""
    return "holdout" if draw(policy.holdout_salt, applicant_id) < policy.holdout else "contact"


def draw(*keys: str) -> float:
    """A number from 0 up to 1 that looks random, and is the same for the same keys on every worker."""
    return int.from_bytes(hashlib.sha256("\n".join(keys).encode()).digest()[:6]) / 2**48


def on_one_line(sql: str) -> str:
    return " ".join(sql.split())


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
