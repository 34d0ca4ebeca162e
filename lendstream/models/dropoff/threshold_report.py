"""The report's sections on who would have been contacted at each threshold or class weight."""

import math
from typing import NamedTuple, Self

import polars as pl

from lendstream.config.policy import DropoffRiskRule, Policy
from lendstream.models.dropoff.accuracy_report import LABEL, SCORE
from lendstream.models.dropoff.examples import Examples
from lendstream.reports import Section, charts, tables
from lendstream.reports.tables import number, percent

_FEWEST_JOURNEYS = 10
_MOST_ACTIONS_LEFT = 10
# How much rarer than usual one of the outcomes must be after the action.
_RARITY = 0.2

_THRESHOLDS = 0.1, 0.15, 0.2, 0.25, 0.3, 0.4, 0.5, 0.6, 0.7, 0.8, 0.9
_FINE_THRESHOLDS = [step / 100 for step in range(1, 101)]
# A precision from fewer is too noisy to draw.
_FEWEST_CONTACTS = 20
_CLASS_WEIGHTS = 0.5, 1.0, 2.0, 3.06, 4.0, 5.96


class _Confusion(NamedTuple):
    """What one threshold does to the journeys. The counts may be fractions, as labels may."""

    leavers_contacted: float
    leavers_missed: float
    finishers_contacted: float
    finishers_left_alone: float

    @classmethod
    def at(cls, peaks: pl.DataFrame, threshold: float) -> Self:
        labels, flagged = peaks["label"].to_numpy(), peaks["p_dropoff"].to_numpy() >= threshold
        caught, missed = labels[flagged].sum(), labels[~flagged].sum()
        return cls(caught, missed, flagged.sum() - caught, (~flagged).sum() - missed)

    @property
    def contact_rate(self) -> float:
        return (self.leavers_contacted + self.finishers_contacted) / sum(self)

    @property
    def precision(self) -> float:
        return _share(self.leavers_contacted, self.finishers_contacted)

    @property
    def recall(self) -> float:
        return _share(self.leavers_contacted, self.leavers_missed)

    @property
    def false_positive_rate(self) -> float:
        return _share(self.finishers_contacted, self.finishers_left_alone)


def _share(part: float, rest: float) -> float:
    return part / (part + rest) if part + rest else math.nan


def closing_actions(examples: Examples) -> list[str]:
    """Actions that come near a journey's end, and after which one outcome hardly ever happens."""
    rate = examples.journeys["dropped"].to_numpy().mean()
    dropped, left = pl.col("dropped").mean(), (pl.col("length") - pl.col("step")).median()
    one_sided = (dropped < _RARITY * rate) | (1 - dropped < _RARITY * (1 - rate))
    return (
        examples.steps.lazy()
        .group_by("action", "journey")
        .agg(pl.col("step").min())
        .join(examples.journeys.lazy(), on="journey")
        .group_by("action")
        .agg(closing=one_sided & (left <= _MOST_ACTIONS_LEFT) & (pl.len() >= _FEWEST_JOURNEYS))
        .filter("closing")
        .sort("action")
        .collect()["action"]
        .to_list()
    )


def before_closing(scored: pl.DataFrame, closing: list[str]) -> pl.DataFrame:
    """Each journey's rows up to, and without, its first closing action."""
    return scored.filter(pl.col("action").is_in(closing).cum_sum().over("journey") == 0)


def threshold_sections(validation: pl.DataFrame, closing: list[str], policy: Policy) -> list[Section]:
    rules = {name: rule for name, rule in policy.rules.items() if isinstance(rule, DropoffRiskRule)}
    first_step = min((rule.from_step for rule in rules.values()), default=1)
    # A journey is contacted once if any of its scores reaches the threshold, so only its highest matters.
    highest = (
        before_closing(validation, closing).filter(pl.col("step") >= first_step).group_by("journey").agg(SCORE.max())
    )
    journeys = validation.filter(pl.col("step") == 1).select("journey", LABEL)
    peaks = journeys.join(highest, on="journey", how="left", maintain_order="left").fill_null(0)
    in_force = {round(rule.fires_from, 4): name for name, rule in rules.items()}
    scope = f"A journey counts as contacted if its score reaches the threshold at step {first_step} or later"
    if closing:
        scope += (
            f", before any closing action ({', '.join(closing)}). Those come near the end and give the outcome away, "
            "so a contact after them is of no use"
        )
    return [_contacts(peaks, in_force, f"{scope}."), _class_weights(peaks)]


def _contacts(peaks: pl.DataFrame, in_force: dict[float, str], scope: str) -> Section:
    def rates(threshold: float) -> dict[str, float]:
        found = _Confusion.at(peaks, threshold)
        return {"Contacted": found.contact_rate, "Precision": found.precision, "Leavers reached": found.recall}

    names = list(rates(0))
    fine = [threshold for threshold in _FINE_THRESHOLDS if (peaks["p_dropoff"] >= threshold).sum() >= _FEWEST_CONTACTS]
    fine_rates = list(map(rates, fine))
    curves = {name: (fine, [row[name] for row in fine_rates]) for name in names}
    points = [_Confusion.at(peaks, threshold) for threshold in _FINE_THRESHOLDS]
    roc = [point.false_positive_rate for point in points], [point.recall for point in points]
    rows = [
        [percent(threshold), *map(percent, rates(threshold).values()), in_force.get(threshold, "")]
        for threshold in sorted({*_THRESHOLDS, *in_force})
    ]
    return Section(
        "Drop-off: contacts by threshold",
        [
            scope,
            "Precision is the share of the contacted who went on to leave. Consent, caps and the holdout are not "
            "applied. What a contact changes can only be measured live, with the lift command.",
            charts.line(
                "Contacts and precision",
                curves,
                "Threshold",
                "Share",
                x_percent=True,
                y_percent=True,
            ),
            charts.line(
                "ROC curve",
                {"": roc},
                "Finishers contacted",
                "Leavers reached",
                x_percent=True,
                y_percent=True,
                diagonal=True,
            ),
            tables.table(["Threshold", *names, "Rule in force"], rows),
        ],
    )


def _class_weights(peaks: pl.DataFrame) -> Section:
    rows = []
    for weight in _CLASS_WEIGHTS:
        threshold = 1 / (1 + weight)
        found = _Confusion.at(peaks, threshold)
        counts = [number(count, 0) for count in found]
        rows.append([number(weight, 2), percent(threshold), *counts, percent(found.precision), percent(found.recall)])
    matrix = ["Leavers contacted", "Leavers missed", "Finishers contacted", "Finishers left alone"]
    return Section(
        "Drop-off: class weights",
        [
            "Counting each leaver w times in training multiplies the predicted odds by w. Cutting that model at 50% is "
            "the same as cutting the calibrated one at 1 / (1 + w), which is how these confusion matrices are made. "
            "To get a row, set the rule's missed_cost to w times its needless_cost; nothing needs retraining.",
            tables.table(["Class weight", "Threshold", *matrix, "Precision", "Leavers reached"], rows),
        ],
    )
