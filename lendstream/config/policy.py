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
    channel: str = Field("email", min_length=1, description="The channel to contact by, as consents name it.")
    expires_after_ms: Duration = duration(
        "expires_after", "1d", description="How long after the rule fires the intervention is still worth sending."
    )


class RiskRule(BaseRule):
    """Fires when acting costs less than not acting, in expectation, or from a given `threshold`."""

    needless_cost: PositiveFloat = Field(1.0, description="The cost of acting where there was no need.")
    missed_cost: PositiveFloat = Field(1.0, description="The cost of not acting where there was need.")
    threshold: Probability | None = Field(
        None, description="The risk from which the rule fires. By default it follows from the two costs."
    )

    @cached_property
    def fires_from(self) -> float:
        break_even = self.needless_cost / (self.needless_cost + self.missed_cost)
        return break_even if self.threshold is None else self.threshold


class DropoffRiskRule(RiskRule):
    trigger: Literal["dropoff_risk"] = Field(
        "dropoff_risk", description="Fires when `p_dropoff` reaches the threshold."
    )
    missed_cost: PositiveFloat = Field(3.0, description="The cost of not contacting someone who leaves.")
    from_step: int = Field(
        3, ge=1, le=MAX_JOURNEY_STEPS, description="The first step of a journey at which the rule may fire."
    )


class StalledRule(BaseRule):
    trigger: Literal["stalled"] = Field("stalled", description="Fires when a journey goes silent, at any step.")
    silence_ms: Duration = duration("silence", "30m", description="How long the journey must be silent.")


class UndrawnRule(RiskRule):
    trigger: Literal["undrawn"] = Field(
        "undrawn", description="Fires when an approved loan is not drawn, and `1 - p_draw` reaches the threshold."
    )
    wait_ms: Duration = duration("wait", "3d", description="How long after the approval to look.")


class ReviewRule(RiskRule):
    trigger: Literal["review"] = Field(
        "review", description="Alerts staff when `p_default` reaches the threshold, or a feature passes its limit."
    )
    channel: str = Field("staff", min_length=1, description="The channel that the alert is marked with.")
    missed_cost: PositiveFloat = Field(3.0, description="The cost of not reviewing a loan that defaults.")
    limits: dict[str, float] = Field(
        default_factory=dict, description="By feature, the highest value that needs no review."
    )


Rule = Annotated[DropoffRiskRule | StalledRule | UndrawnRule | ReviewRule, Field(discriminator="trigger")]


def _default_rules() -> dict[str, Rule]:
    return {rule.trigger: rule for rule in (DropoffRiskRule(), StalledRule(), UndrawnRule(), ReviewRule())}


class Cutoffs(Section):
    """Limits on `p_default`. Between the two, an application is referred."""

    approve_below: Probability = Field(description="Approve if `p_default` is below this.")
    decline_from: Probability = Field(description="Decline if `p_default` is this or more.")

    @model_validator(mode="after")
    def _check_order(self) -> Self:
        if self.approve_below > self.decline_from:
            raise ValueError("approve_below is above decline_from; swap them")
        return self


class Knockout(Section):
    """Decides on one attribute or feature, whatever the model says."""

    attribute: str | None = Field(None, description="The application's field to test. Give this or `feature`.")
    feature: str | None = Field(None, description="The feature to test.")
    below: float | None = Field(None, description="Applies if the value is below this.")
    above: float | None = Field(None, description="Applies if the value is above this.")
    one_of: list[Scalar] = Field(
        default_factory=list, description="Applies if the value is one of these, in any spelling."
    )
    decision: Literal["decline", "refer"] = Field("decline", description="The decision where the rule applies.")

    @model_validator(mode="after")
    def _check_complete(self) -> Self:
        if (self.attribute is None) == (self.feature is None):
            raise ValueError("name either an `attribute` or a `feature`")
        if self.below is None and self.above is None and not self.one_of:
            raise ValueError("give `below`, `above` or `one_of`")
        return self


class Policy(Section):
    rules: dict[str, Rule] = Field(
        default_factory=_default_rules,
        description="An intervention rule. Naming any replaces the four defaults, which are one for each trigger.",
    )
    cutoffs: Cutoffs | None = Field(
        None, description="Limits on `p_default`. Between the two, an application is referred."
    )
    knockouts: dict[str, Knockout] = Field(
        default_factory=dict, description="A rule that decides on one field or feature, whatever the model says."
    )

    quiet_hours: tuple[time, time] = Field(
        (time(21), time(8)),
        description="No contact from the first local time until the second. Equal times mean no quiet hours.",
    )
    time_zone: ZoneInfo = Field(ZoneInfo("UTC"), description="The IANA time zone of people whose own is unknown.")
    max_per_day: int = Field(
        1, ge=0, le=100, description="The most contacts to one person in any 24 hours, over all rules."
    )
    max_per_week: int = Field(3, ge=0, le=100, description="The same for any 7 days.")
    holdout: Probability = Field(
        0.1, description="The share of people who are never contacted, so that lift can be measured."
    )
    holdout_salt: str = Field("lendstream", description="Another salt draws a new holdout.")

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
