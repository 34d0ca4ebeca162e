"""The difference between two arms' success rates, its interval, and how many people it takes to see one."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import NormalDist
from typing import Literal, NamedTuple

_Z_95, _Z_POWER = NormalDist().inv_cdf(0.975), NormalDist().inv_cdf(0.8)
# Before the planned size is reached, only p < 0.001 counts (Haybittle and Peto), so looking daily costs little.
_Z_EARLY = NormalDist().inv_cdf(0.9995)

Verdict = Literal["raises", "lowers", "no clear effect", "not enough data"]


class Arm(NamedTuple):
    people: int
    successes: int


class Stratum(NamedTuple):
    """People who were assigned with the same odds. Neither arm is empty."""

    contact: Arm
    holdout: Arm


@dataclass(frozen=True)
class Comparison:
    """Rates and their difference are shares, and null while nobody can be compared."""

    contact_people: int
    holdout_people: int
    contact_rate: float | None
    holdout_rate: float | None
    lift: float | None
    low: float | None
    high: float | None
    people_needed: int
    verdict: Verdict


def compare(strata: Sequence[Stratum], smallest_lift: float, planned_holdout: float) -> Comparison:
    """Strata are weighted as by Mantel and Haenszel, so a change of the holdout's size cannot pass for an effect."""
    if not strata:
        needed = people_needed(0.5, smallest_lift, planned_holdout)
        return Comparison(0, 0, None, None, None, None, None, needed, "not enough data")
    weights = [1 / (1 / contact.people + 1 / holdout.people) for contact, holdout in strata]
    contact, holdout = (_pool(arms, weights) for arms in zip(*strata, strict=True))
    people = contact.people + holdout.people
    # Drawn towards a half, so that a few lucky people do not promise a small trial.
    base_rate = (holdout.rate * holdout.people + 2) / (holdout.people + 4)
    needed = people_needed(base_rate, smallest_lift, holdout.people / people)
    least, most = _interval(contact, holdout, _Z_95 if people >= needed else _Z_EARLY)
    unclear: Verdict = "no clear effect" if people >= needed else "not enough data"
    return Comparison(
        contact.people,
        holdout.people,
        contact.rate,
        holdout.rate,
        contact.rate - holdout.rate,
        *_interval(contact, holdout, _Z_95),
        needed,
        "raises" if least > 0 else "lowers" if most < 0 else unclear,
    )


def people_needed(base_rate: float, lift: float, holdout_share: float) -> int:
    """The size of a trial that finds this lift four times in five, at the 5% level."""
    lifted_rate = min(base_rate + lift, 1)
    variance = base_rate * (1 - base_rate) / holdout_share + lifted_rate * (1 - lifted_rate) / (1 - holdout_share)
    return math.ceil((_Z_95 + _Z_POWER) ** 2 * variance / lift**2)


class _Pooled(NamedTuple):
    people: int
    rate: float
    # The size of an unweighted sample that would be as precise.
    worth: float

    def margins(self, z: float) -> tuple[float, float]:
        """How far Wilson's interval reaches below and above the rate."""
        pull = z * z / self.worth
        centre = (self.rate + pull / 2) / (1 + pull)
        reach = math.sqrt(pull * self.rate * (1 - self.rate) + pull * pull / 4) / (1 + pull)
        return self.rate - centre + reach, centre + reach - self.rate


def _pool(arms: Sequence[Arm], weights: Sequence[float]) -> _Pooled:
    weighted, total = list(zip(arms, weights, strict=True)), sum(weights)
    return _Pooled(
        sum(arm.people for arm in arms),
        sum(weight * (arm.successes / arm.people) for arm, weight in weighted) / total,
        total**2 / sum(weight**2 / arm.people for arm, weight in weighted),
    )


def _interval(contact: _Pooled, holdout: _Pooled, z: float) -> tuple[float, float]:
    """Newcombe's, which keeps its coverage in a small holdout and at rates near 0 or 1."""
    (contact_below, contact_above), (holdout_below, holdout_above) = contact.margins(z), holdout.margins(z)
    lift = contact.rate - holdout.rate
    return lift - math.hypot(contact_below, holdout_above), lift + math.hypot(contact_above, holdout_below)
