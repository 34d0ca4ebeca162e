"""The report's sections on whom a threshold, or a class weight, would have had contacted."""

import numpy as np
import polars as pl

from lendstream.config.policy import DropoffRiskRule, Policy
from lendstream.models.dropoff.closing import before_closing
from lendstream.models.dropoff.metrics import LABEL, SCORE, confusion, share
from lendstream.reports import Section, charts, tables
from lendstream.reports.tables import number, percent

_THRESHOLDS = 0.1, 0.15, 0.2, 0.25, 0.3, 0.4, 0.5, 0.6, 0.7, 0.8, 0.9
_FINE_THRESHOLDS = [step / 100 for step in range(1, 101)]
# A precision from fewer is too noisy to draw.
_FEWEST_CONTACTS = 20
_CLASS_WEIGHTS = 0.5, 1.0, 2.0, 3.06, 4.0, 5.96


def threshold_sections(judged: pl.DataFrame, closing: list[str], policy: Policy) -> list[Section]:
    rules = {name: rule for name, rule in policy.rules.items() if isinstance(rule, DropoffRiskRule)}
    first_step = min((rule.from_step for rule in rules.values()), default=1)
    # A journey is contacted once if any of its scores reaches the threshold, so only its highest matters.
    highest = before_closing(judged, closing).filter(pl.col("step") >= first_step).group_by("journey").agg(SCORE.max())
    journeys = judged.filter(pl.col("step") == 1).select("journey", LABEL)
    peaks = journeys.join(highest, on="journey", how="left", maintain_order="left").fill_null(0)
    in_force = {round(rule.fires_from, 4): name for name, rule in rules.items()}
    scope = f"A journey counts as contacted if its score reaches the threshold at step {first_step} or later"
    if closing:
        scope += (
            f", before any closing action ({', '.join(closing)}). Those come near the end and give the outcome away, "
            "so a contact after them is of no use"
        )
    return [_contacts(peaks, in_force, f"{scope}."), _class_weights(peaks)]


def _rates(peaks: pl.DataFrame, threshold: float) -> tuple[float, float, float]:
    """The share contacted, the precision and the share of leavers reached."""
    caught, missed, needless, _ = confusion(peaks, threshold)
    return (caught + needless) / len(peaks), share(caught, caught + needless), share(caught, caught + missed)


def _contacts(peaks: pl.DataFrame, in_force: dict[float, str], scope: str) -> Section:
    names = "Contacted", "Precision", "Leavers reached"
    fine = [threshold for threshold in _FINE_THRESHOLDS if (peaks["p_dropoff"] >= threshold).sum() >= _FEWEST_CONTACTS]
    rates = [_rates(peaks, threshold) for threshold in fine]
    curves = {name: (fine, [row[column] for row in rates]) for column, name in enumerate(names)}
    caught, missed, needless, spared = np.array([confusion(peaks, threshold) for threshold in _FINE_THRESHOLDS]).T
    roc = map(share, needless, needless + spared), map(share, caught, caught + missed)
    rows = [
        [percent(threshold), *map(percent, _rates(peaks, threshold)), in_force.get(threshold, "")]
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
        counts = [number(count, 0) for count in confusion(peaks, threshold)]
        rows.append([number(weight, 2), percent(threshold), *counts, *map(percent, _rates(peaks, threshold)[1:])])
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
