"""Training's reports and the monitor give the same figures for the same scores and outcomes."""

import re

import numpy as np
import polars as pl
import pytest

from lendstream.models.credit.report.performance import ranking_section, stability_section
from lendstream.models.dropoff.accuracy_report import reliability
from lendstream.reports import render_report
from tests.support.monitoring import ALL_MATURE_MS, Loan, feed, plain_bundle

RANDOM = np.random.default_rng(0)
# The report makes two periods of these.
SCORES = np.concatenate([RANDOM.beta(2, 8, 200), RANDOM.beta(3, 6, 200)])
LABELS = (RANDOM.random(len(SCORES)) < SCORES).astype(np.float32)
LOANS = [Loan(number) for number in range(len(SCORES))]


class Applications:
    outcomes = pl.DataFrame({"time": [loan.time_ms for loan in LOANS]})

    def __len__(self):
        return len(LOANS)

    def title(self, target):
        return target

    def target(self, name):
        return LABELS


class Evaluation:
    """What the report reads of a tested model."""

    def __init__(self):
        self.serving, self.target, self.risk = "msis", "mob1", SCORES
        self.scores = {"msis": {"mob1": SCORES}}
        self.tested, self.titles = Applications(), {"msis": "MSIS"}

    def labels(self):
        return LABELS

    def labelled(self, recipe=None, target=None):
        return LABELS, SCORES


def first_row(section):
    cells = re.findall(r"<td[^>]*>(.*?)</td>", render_report("", [section]).split("</tr>")[1])
    return [re.sub(r"<.*?>", "", cell) for cell in cells]


@pytest.fixture
def accuracy(new_monitor):
    pairs = []
    for loan, score, label in zip(LOANS, SCORES, LABELS, strict=True):
        pairs += [loan.application(), loan.score(targets={"mob1": score}), loan.outcome("drawn")]
        pairs += [loan.outcome("overdue", days=60, period=1)] * int(label)
    (found,) = feed(new_monitor(), pairs, ALL_MATURE_MS).accuracy
    return found


def test_the_auc_and_its_interval_agree(accuracy):
    _, _, _, estimate, *_ = first_row(ranking_section(Evaluation()))
    expected = accuracy.auc, accuracy.auc - accuracy.auc_margin, accuracy.auc + accuracy.auc_margin
    assert re.findall(r"0\.\d+", estimate) == [f"{figure:.3f}" for figure in expected]


def test_the_calibration_groups_agree(accuracy):
    groups = reliability(pl.DataFrame({"label": LABELS, "p_dropoff": SCORES}))
    assert np.array(accuracy.calibration) == pytest.approx(np.column_stack([groups.predicted, groups.observed]))
    assert accuracy.calibration_error == pytest.approx(groups.error)


def test_the_psi_agrees(new_monitor):
    _, _, _, reported, *_ = first_row(stability_section(Applications(), SCORES, Evaluation()))
    monitor = new_monitor(plain_bundle(scores={"p_default": SCORES}))
    (drift,) = feed(monitor, [LOANS[at].score(p_default=SCORES[at]) for at in range(200)]).drift
    assert drift.psi > 0.1
    assert reported == f"{drift.psi:.3f}"
