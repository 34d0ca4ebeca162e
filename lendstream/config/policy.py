"""The `[policy]` section: cut-offs, intervention rules, the contact gate and the holdout."""

import hashlib
from collections.abc import Iterator
from datetime import time
from functools import cached_property
from typing import Annotated, Any, Literal, NamedTuple, Self
from zoneinfo import ZoneInfo

from pydantic import Field, PositiveFloat, field_validator, model_validator

from lendstream.config.decisions import Band, Cutoffs, Explore, Knockout, Terms
from lendstream.config.section import Section, duration, optional
from lendstream.events.outputs import MAX_JOURNEY_STEPS, Probability
from lendstream.times import Duration

IN_APP = "in_app"


class BaseRule(Section):
    channel: str = Field("email", min_length=1, description="The channel to contact by, as consents name it.")
    expires_after_ms: Duration = duration(
        "expires_after", "1d", description="How long after the rule fires the intervention is still worth sending."
    )
    when: str | None = optional(None, "An expression that must hold too. If it is unknown, only staff are told.")
    fields: list[str] = optional([], "Fields, features, scores or terms for the intervention to carry.", max_length=20)
    variants: list[str] = optional([], "Versions of the message. Each person is given one at random.", max_length=20)

    @field_validator("variants")
    @classmethod
    def _check_variants(cls, variants: list[str]) -> list[str]:
        if len(variants) == 1 or len(set(variants)) < len(variants):
            raise ValueError("expected two or more different names")
        return variants


def _break_even(needless_cost: float, missed_cost: float) -> float:
    return needless_cost / (needless_cost + missed_cost)


class RiskRule(BaseRule):
    """Fires when acting costs less than not acting, in expectation, or from a given `threshold`."""

    needless_cost: PositiveFloat = Field(1.0, description="The cost of acting where there was no need.")
    missed_cost: PositiveFloat = Field(1.0, description="The cost of not acting where there was need.")
    threshold: Probability | None = Field(
        None, description="The risk from which the rule fires. By default it follows from the two costs."
    )

    @cached_property
    def fires_from(self) -> float:
        return _break_even(self.needless_cost, self.missed_cost) if self.threshold is None else self.threshold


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
    needless_cost: PositiveFloat | None = optional(None, "The cost of contacting someone who would have come back.")
    missed_cost: PositiveFloat | None = optional(None, "The cost of not contacting someone who never comes back.")
    threshold: Probability | None = optional(
        None, "The `p_no_return` from which it fires. With neither this nor a cost, it fires at any risk."
    )

    @cached_property
    def fires_from(self) -> float | None:
        if self.threshold is None and (self.needless_cost or self.missed_cost):
            return _break_even(self.needless_cost or 1, self.missed_cost or 1)
        return self.threshold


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
    referrals: bool = optional(
        False, "Alert once on each referral, and on no decline. The threshold then counts only where nothing decides."
    )

    @model_validator(mode="before")
    @classmethod
    def _fire_on_a_lone_when(cls, given: Any) -> Any:
        others = "threshold", "needless_cost", "missed_cost", "limits", "referrals"
        is_lone = isinstance(given, dict) and "when" in given and given.keys().isdisjoint(others)
        return given | {"threshold": 0} if is_lone else given


Rule = Annotated[DropoffRiskRule | StalledRule | UndrawnRule | ReviewRule, Field(discriminator="trigger")]


def _default_rules() -> dict[str, Rule]:
    rules: list[Rule] = [
        DropoffRiskRule.model_validate({"channel": IN_APP, "expires_after": "5m"}),
        StalledRule(needless_cost=1, missed_cost=2),
        UndrawnRule(),
        ReviewRule(referrals=True),
    ]
    return {rule.trigger: rule for rule in rules}


class Channel(Section):
    """How the gate treats one channel."""

    needs_consent: bool = Field(True, description="If false, only a refusal stops a contact. False for `in_app`.")
    keeps_quiet_hours: bool = Field(True, description="Whether contacts wait for their end. False for `in_app`.")
    max_per_day: int | None = Field(
        None, ge=0, le=100, description="With this or the next, the channel has its own caps. 1 for `in_app`."
    )
    max_per_week: int | None = Field(None, ge=0, le=100, description="The same for any 7 days. 3 for `in_app`.")

    @property
    def has_own_caps(self) -> bool:
        return self.max_per_day is not None or self.max_per_week is not None


_IN_APP_CHANNEL = {"needs_consent": False, "keeps_quiet_hours": False, "max_per_day": 1, "max_per_week": 3}
_CHANNELS = dict.fromkeys(("email", "sms", "push", "phone", "post", "staff"), Channel())
_CHANNELS[IN_APP] = Channel.model_validate(_IN_APP_CHANNEL)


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

    channels: dict[str, Channel] = optional(
        {}, f"A further channel that rules may name, or changes to one of these: {', '.join(_CHANNELS)}."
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

    @field_validator("channels", mode="before")
    @classmethod
    def _complete_in_app(cls, channels: Any) -> Any:
        if isinstance(channels, dict) and isinstance(channels.get(IN_APP), dict):
            return channels | {IN_APP: _IN_APP_CHANNEL | channels[IN_APP]}
        return channels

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

    def rule_expressions(self, *triggers: str) -> Iterator[Source]:
        """Of the intervention rules with these triggers, or of all."""
        for name, rule in self.rules.items():
            if rule.when is not None and (not triggers or rule.trigger in triggers):
                yield Source(f"policy.rules.{name}.when", rule.when)

    @property
    def known_channels(self) -> dict[str, Channel]:
        return _CHANNELS | self.channels

    @cached_property
    def version(self) -> str:
        """A channel counts only if a rule uses it and the gate treats it specially. Declaring one changes nothing."""
        used = {rule.channel for rule in self.rules.values()}
        special = [
            name + channel.model_dump_json()
            for name, channel in self.known_channels.items()
            if name in used and channel != Channel()
        ]
        return hashlib.sha256("".join([self.model_dump_json(exclude={"channels"}), *special]).encode()).hexdigest()[:12]

    def features_used(self) -> set[str]:
        limited = {name for rule in self.rules.values() if isinstance(rule, ReviewRule) for name in rule.limits}
        return limited | {rule.feature for rule in self.knockouts.values() if rule.feature}
