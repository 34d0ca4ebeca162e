"""The policy's rules, sorted by trigger."""

from collections.abc import Collection, Iterator, Mapping

from lendstream.config.policy import DropoffRiskRule, Policy, ReviewRule, StalledRule, UndrawnRule
from lendstream.events import AttributeValue


class Triggers:
    def __init__(self, policy: Policy) -> None:
        rules = policy.rules.items()
        self.dropoff_risk = {name: rule for name, rule in rules if isinstance(rule, DropoffRiskRule)}
        self.stalled = {name: rule for name, rule in rules if isinstance(rule, StalledRule)}
        self.undrawn = {name: rule for name, rule in rules if isinstance(rule, UndrawnRule)}
        self.review = {name: rule for name, rule in rules if isinstance(rule, ReviewRule)}
        self.least_dropoff_risk = min((rule.fires_from for rule in self.dropoff_risk.values()), default=2.0)

    def on_dropoff_score(self, step: int, p_dropoff: float, fired: Collection[str]) -> Iterator[tuple[str, str]]:
        """Each rule that fires, with its reason."""
        for name, rule in self.dropoff_risk.items():
            if name not in fired and step >= rule.from_step and p_dropoff >= rule.fires_from:
                yield name, f"drop-off risk of {p_dropoff:.0%} after action {step}"

    def on_credit_score(
        self, p_default: float | None, features: Mapping[str, AttributeValue]
    ) -> Iterator[tuple[str, str]]:
        for name, rule in self.review.items():
            reasons = (
                [f"default risk of {p_default:.0%}"] if p_default is not None and p_default >= rule.fires_from else []
            )
            for feature, limit in rule.limits.items():
                if isinstance(value := features[feature], int | float) and value > limit:
                    reasons.append(f"{feature} is {value:.15g}, above {limit:.15g}")
            if reasons:
                yield name, "; ".join(reasons)

    def unlikely_to_draw(self, p_draw: float | None) -> list[str]:
        return [name for name, rule in self.undrawn.items() if p_draw is not None and 1 - p_draw >= rule.fires_from]
