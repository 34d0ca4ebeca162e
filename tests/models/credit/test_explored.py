"""The random cell's loans measure the risk of the declined, and correct the model."""

import json

import numpy as np
import polars as pl
import pytest
from scipy.special import expit

from lendstream.config import Config
from lendstream.history.reader import History
from lendstream.models.credit.explored import fit_correction
from lendstream.models.training import train_bundle
from tests.models.credit.loans import FIELDS, START_MS, applicants, lend
from tests.support import messages

OF_LOANS = np.linspace(-4, -2, 500)


def correction(count, rate, weights=None):
    defaults = (np.arange(count) < rate * count).astype(float)
    return fit_correction(OF_LOANS, np.zeros(count), defaults, np.ones(count) if weights is None else weights)


def test_many_loans_move_the_declined_to_their_measured_rate_and_leave_the_approved():
    found = correction(5000, 0.3)

    assert (found.predicted, found.corrected) == pytest.approx((0.5, 0.3), abs=0.003)
    assert expit(found.level + found.slope * OF_LOANS).mean() == pytest.approx(expit(OF_LOANS).mean(), abs=1e-4)


def test_a_few_loans_move_them_little():
    assert 0.45 < correction(3, 0).corrected < 0.5


def test_a_loan_counts_for_as_many_as_it_stands_for():
    weights = np.where(np.arange(8000) < 4000, 10.0, 30.0)

    assert correction(8000, 0.5, weights).corrected == pytest.approx(0.25, abs=0.005)


def test_training_learns_from_the_random_cell_what_the_approved_cannot_show(tmp_path):
    people, random = applicants(4000), np.random.default_rng(1)
    declined = ~people["approved"].to_numpy()
    is_explored = declined & (random.random(len(people)) < 0.5)
    # The declined are much safer than the approved suggest.
    period = np.where(declined, random.random(len(people)) < 0.2, people["period"])
    lend(tmp_path / "history", people.with_columns(approved=~declined | is_explored, period=pl.Series(period)))
    scores = [
        messages.credit_score(
            f"s{at}", applicant_id=f"u{at}", application_id=f"a{at}", time=START_MS, explore_share=0.5
        )
        for at in np.flatnonzero(is_explored)
    ]
    (tmp_path / "history" / "credit-scores.jsonl").write_text("\n".join(map(json.dumps, scores)))
    config = Config.model_validate({"features": {}, "profit": {"margin": 0.2, "loss_rate": 0.7}})

    bundle = train_bundle(History.open(tmp_path / "history"), config, tmp_path / "bundle")

    rows = people.filter(declined).select(FIELDS).to_dicts()
    assert np.mean([score.p_default for score in bundle.credit.score(rows, [{}] * len(rows))]) == pytest.approx(
        0.2, abs=0.03
    )
    report = (tmp_path / "bundle" / "report.html").read_text()
    assert "Risk on rejects, measured" in report
    assert "Expected profit" in report
