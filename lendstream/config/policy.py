"""The `[policy]` section: cut-offs, intervention rules, the contact gate and the holdout."""

import hashlib
from collections.abc import Iterator
from datetime import time
from functools import cached_property
from typing import Annotated, Literal, NamedTuple, Self
from zoneinfo import ZoneInfo

from pydantic import Field, PositiveFloat, field_validator, model_validator

from lendstream.config.decisions import Band, Cutoffs, Explore, Knockout, Terms
from lendstream.config.section import Section, duration, optional
from lendstream.events.outputs import MAX_JOURNEY_STEPS, Probability
from lendstream.times import Duration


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


class Source(NamedTuple):
    """One of the policy's expressions, and where it stands in the file."""

    place: str
    sql: str
    is_condition: bool = True


class Policy(Section):
    rules: dict[str, Rule] = Field(
        default_factory=_default_rules,
        description="An intervention rule. Naming any replaces the four defaults, which are one for each trigger.",
    )
    cutoffs: Cutoffs | None = Field(
        None, description="Limits on `p_default`. Between the two, an application is referred."
    )
    knockouts: dict[str, Knockout] = Field(
        default_factory=dict, description="A rule that declines or refers, whatever the model says."
    )
    bands: list[Band] = optional([], "A decision table, in place of `cutoffs`. The first band that matches decides.")
    explore: Explore | None = optional(None, "Approves a random share of those declined for their score.")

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

    @model_validator(mode="after")
    def _check_decisions(self) -> Self:
        if self.cutoffs and self.bands:
            raise ValueError("give `cutoffs` or `bands`, not both")
        if self.explore and not self.decides_by_score:
            raise ValueError("`explore` needs `cutoffs` or `bands`, since without them nobody is declined for a score")
        if any(band.when is None for band in self.bands[:-1]):
            raise ValueError("a band without `when` takes all others, so it must be the last")
        if len(self.named_bands) < len(self.bands):
            raise ValueError("two bands have the same `name`")
        return self

    @property
    def decides_by_score(self) -> bool:
        return bool(self.cutoffs or self.bands)

    @property
    def named_bands(self) -> dict[str, Band]:
        return {band.name or f"band {number}": band for number, band in enumerate(self.bands, 1)}

    @property
    def explored_terms(self) -> Terms:
        if self.explore and self.explore.terms is not None:
            return self.explore.terms
        return next((band.terms for band in reversed(self.bands) if band.decision == "approve"), {})

    def decision_expressions(self) -> Iterator[Source]:
        for name, rule in self.knockouts.items():
            if rule.when is not None:
                yield Source(f"policy.knockouts.{name}.when", rule.when)
        for name, band in self.named_bands.items():
            if band.when is not None:
                yield Source(f"policy.bands ({name}), when", band.when)
            for term, sql in band.terms.items():
                yield Source(f"policy.bands ({name}), terms.{term}", sql, is_condition=False)
        for term, sql in ((self.explore and self.explore.terms) or {}).items():
            yield Source(f"policy.explore.terms.{term}", sql, is_condition=False)

    @cached_property
    def version(self) -> str:
        return hashlib.sha256(self.model_dump_json().encode()).hexdigest()[:12]

    def features_used(self) -> set[str]:
        limited = {name for rule in self.rules.values() if isinstance(rule, ReviewRule) for name in rule.limits}
        return limited | {rule.feature for rule in self.knockouts.values() if rule.feature}
