"""The `[policy]` section: cut-offs, intervention rules, the contact gate and the holdout."""

import hashlib
from datetime import time
from functools import cached_property
from typing import Annotated, Literal, Self
from zoneinfo import ZoneInfo

from pydantic import Field, PositiveFloat, field_validator, model_validator

from lendstream.config.section import Section, duration
from lendstream.events.outputs import MAX_JOURNEY_STEPS
from lendstream.events.values import Scalar
from lendstream.times import Duration

Probability = Annotated[float, Field(ge=0, le=1)]


class BaseRule(Section):
    channel: str = Field("email", min_length=1)
    expires_after_ms: Duration = duration("expires_after", "1d")


class RiskRule(BaseRule):
    """Fires when acting costs less than not acting, in expectation, or from a given `threshold`."""

    needless_cost: PositiveFloat = 1.0
    missed_cost: PositiveFloat = 1.0
    threshold: Probability | None = None

    @cached_property
    def fires_from(self) -> float:
        break_even = self.needless_cost / (self.needless_cost + self.missed_cost)
        return break_even if self.threshold is None else self.threshold


class DropoffRiskRule(RiskRule):
    trigger: Literal["dropoff_risk"] = "dropoff_risk"
    missed_cost: PositiveFloat = 3.0
    from_step: int = Field(3, ge=1, le=MAX_JOURNEY_STEPS)


class StalledRule(BaseRule):
    trigger: Literal["stalled"] = "stalled"
    silence_ms: Duration = duration("silence", "30m")


class UndrawnRule(RiskRule):
    trigger: Literal["undrawn"] = "undrawn"
    wait_ms: Duration = duration("wait", "3d")


class ReviewRule(RiskRule):
    trigger: Literal["review"] = "review"
    channel: str = Field("staff", min_length=1)
    missed_cost: PositiveFloat = 3.0
    # The highest value of each feature that needs no review.
    limits: dict[str, float] = Field(default_factory=dict)


Rule = Annotated[DropoffRiskRule | StalledRule | UndrawnRule | ReviewRule, Field(discriminator="trigger")]


def _default_rules() -> dict[str, Rule]:
    return {rule.trigger: rule for rule in (DropoffRiskRule(), StalledRule(), UndrawnRule(), ReviewRule())}


class Cutoffs(Section):
    """Limits on `p_default`. Between the two, an application is referred."""

    approve_below: Probability
    decline_from: Probability

    @model_validator(mode="after")
    def _check_order(self) -> Self:
        if self.approve_below > self.decline_from:
            raise ValueError("approve_below is above decline_from; swap them")
        return self


class Knockout(Section):
    """Decides on one attribute or feature, whatever the model says."""

    attribute: str | None = None
    feature: str | None = None
    below: float | None = None
    above: float | None = None
    one_of: list[Scalar] = Field(default_factory=list)
    decision: Literal["decline", "refer"] = "decline"

    @model_validator(mode="after")
    def _check_complete(self) -> Self:
        if (self.attribute is None) == (self.feature is None):
            raise ValueError("name either an `attribute` or a `feature`")
        if self.below is None and self.above is None and not self.one_of:
            raise ValueError("give `below`, `above` or `one_of`")
        return self


class Policy(Section):
    rules: dict[str, Rule] = Field(default_factory=_default_rules)
    cutoffs: Cutoffs | None = None
    knockouts: dict[str, Knockout] = Field(default_factory=dict)

    # From the first time of day until the second. Equal times mean no quiet hours.
    quiet_hours: tuple[time, time] = (time(21), time(8))
    # For people whose own zone is unknown.
    time_zone: ZoneInfo = ZoneInfo("UTC")
    max_per_day: int = Field(1, ge=0, le=100)
    max_per_week: int = Field(3, ge=0, le=100)
    holdout: Probability = 0.1
    holdout_salt: str = "lendstream"

    @field_validator("quiet_hours", mode="before")
    @classmethod
    def _refuse_numbers(cls, hours: object) -> object:
        # Pydantic would read 21 as 21 seconds past midnight.
        if isinstance(hours, list) and any(isinstance(hour, int | float) for hour in hours):
            raise ValueError('expected times of day such as ["21:00", "08:00"], found a number')
        return hours

    @field_validator("quiet_hours")
    @classmethod
    def _refuse_offsets(cls, hours: tuple[time, time]) -> tuple[time, time]:
        if any(hour.tzinfo for hour in hours):
            raise ValueError("quiet hours are in each person's own time zone, so they take no offset")
        return hours

    @cached_property
    def version(self) -> str:
        return hashlib.sha256(self.model_dump_json().encode()).hexdigest()[:12]

    def features_used(self) -> set[str]:
        limited = {name for rule in self.rules.values() if isinstance(rule, ReviewRule) for name in rule.limits}
        return limited | {rule.feature for rule in self.knockouts.values() if rule.feature}
