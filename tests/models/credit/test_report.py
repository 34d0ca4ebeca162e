import shutil

import numpy as np
import polars as pl
import pytest
from playwright.sync_api import sync_playwright

from lendstream.history.labels import TARGETS
from lendstream.models.credit.evaluation import Evaluation
from lendstream.models.credit.report.cutoffs import assumed_outcomes
from lendstream.models.credit.report.fairness import fairness_section
from lendstream.models.credit.report.overview import model_warnings
from lendstream.models.credit.training_set import TrainingSet
from tests.models.credit.loans import selection_from


def evaluation_of(labels, msis, xgboost=None, credit=1, **groups):
    known = {"mob6": pl.Series(labels, dtype=pl.Int8), "credit": credit}
    outcomes = pl.DataFrame(dict.fromkeys(TARGETS) | known)
    dataset = TrainingSet(
        outcomes, {name: pl.Series(groups[name]) for name in groups}, pl.DataFrame(), {}, [], list(groups)
    )
    scores = {"msis": {"mob6": np.array(msis)}, "xgboost": {"mob6": np.array(msis if xgboost is None else xgboost)}}
    return Evaluation(dataset, "mob6", "msis", scores, is_out_of_time=True)


def test_the_report_shows_whole_in_a_browser_with_no_network(msis_bundle):
    with sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=shutil.which("chromium")).new_page()
        requests = []
        page.on("request", lambda request: requests.append(request.url))
        page.goto((msis_bundle.path / "report.html").as_uri())
        assert len(requests) == 1
        assert page.locator("h2").all_inner_texts()[:10] == [
            "Credit model",
            "Labels and maturity",
            "Ranking",
            "Calibration",
            "Stability over time",
            "Cut-offs",
            "Risk on rejects",
            "Fairness",
            "Importance and reasons",
            "Inputs left out",
        ]
        text = page.inner_text("body")
        assert msis_bundle.version in text and f"{msis_bundle.summary['credit']['auc']:.2f}"[:3] in text
        assert "female" in text
        assert page.locator("polyline").count() >= 10
        assert page.evaluate("[...document.querySelectorAll('.table')].every(t => t.scrollWidth <= t.clientWidth)")


def test_only_the_odds_of_rejects_are_multiplied():
    evaluation = evaluation_of([1, None, None], [0.2, 0.2, 0.2], credit=[1, 1, 0])
    assert assumed_outcomes(evaluation, 4) == pytest.approx([1, 0.2, 0.5])


def test_fairness_gives_each_groups_rates():
    risk = [0.1] * 80 + [0.9] * 20 + [0.1] * 40 + [0.9] * 60
    section = fairness_section(evaluation_of([0] * 200, risk, sex=["a"] * 100 + ["b"] * 100), cutoff=0.5)
    page = "".join(section.blocks)
    assert "80.0% (71.1% to 86.7%)" in page
    assert "0.50 (0.39 to 0.65)" in page
    assert "group b is approved at under four fifths of the highest rate." in page


def test_the_report_says_when_xgboost_looks_better(loan_history):
    sample, random = selection_from(loan_history).sample, np.random.default_rng(0)
    labels = random.integers(2, size=400)
    weak, strong = (labels + spread * random.normal(size=400) for spread in (3, 1))
    assert "XGBoost alone looks better" in " ".join(model_warnings(sample, evaluation_of(labels, weak, strong)))
    assert "XGBoost" not in " ".join(model_warnings(sample, evaluation_of(labels, strong, weak)))
