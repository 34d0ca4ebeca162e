import json
from contextlib import contextmanager

import numpy as np
import polars as pl
import pytest
from playwright.sync_api import sync_playwright

from lendstream.config import Config
from lendstream.config.credit import CreditSettings
from lendstream.history.labels import TARGETS
from lendstream.models.credit.evaluation import Evaluation, evaluate
from lendstream.models.credit.input_selection import select_inputs
from lendstream.models.credit.report.cutoffs import assumed_outcomes
from lendstream.models.credit.report.fairness import compare_groups
from lendstream.models.credit.report.labels import vintage_curves
from lendstream.models.credit.report.overview import model_warnings
from lendstream.models.credit.training_set import TrainingSet
from lendstream.models.training import train_bundle
from lendstream.simulator.local_replay import replay_in_process
from lendstream.times import DAY_MS
from tests.models.credit.loans import FIELDS, START_MS, applicants, dataset_of, lend, selection_from
from tests.support.monitoring import program


def evaluation_of(labels, msis, xgboost=None, credit=1, **groups):
    known = {"mob6": pl.Series(labels, dtype=pl.Int8), "credit": credit}
    outcomes = pl.DataFrame(dict.fromkeys(TARGETS) | known)
    dataset = TrainingSet(
        outcomes, {name: pl.Series(groups[name]) for name in groups}, pl.DataFrame(), {}, [], list(groups)
    )
    scores = {"msis": {"mob6": np.array(msis)}, "xgboost": {"mob6": np.array(msis if xgboost is None else xgboost)}}
    return Evaluation(dataset, "mob6", "msis", scores, is_out_of_time=True)


POLICY = {
    "cutoffs": {"approve_below": 0.1, "decline_from": 0.2},
    "knockouts": {"homeless": {"attribute": "housing", "one_of": ["none"]}},
}
# The narrowest of A4 and US Letter, less the browser's margins.
PAPER_PX, PHONE_PX = 718, 360


@pytest.fixture(scope="module")
def lender(tmp_path_factory):
    """Its applicants get riskier over time, so the tested model's thresholds are not those of the one that ships."""
    people = applicants(3000).with_columns(
        pl.when(pl.int_range(3000) > 2200, pl.int_range(3000) % 3 == 0).then(3).otherwise("period").alias("period"),
        old_score=(600 - 40 * pl.col("debt")).round(),
        age=20 + pl.int_range(3000) % 60,
    )
    history = lend(tmp_path_factory.mktemp("history"), people, [*FIELDS, "old_score", "age"])
    credit = {"benchmark": "old_score", "allow_protected": ["age"], "reason_texts": {"debt": "Debt is too low"}}
    config = Config.model_validate({"features": {}, "credit": credit, "policy": POLICY})
    return history, config, train_bundle(history, config, tmp_path_factory.mktemp("bundle"))


@pytest.fixture(scope="module")
def replayed(lender, tmp_path_factory):
    history, config, bundle = lender
    replay_in_process(history, bundle, config, out := tmp_path_factory.mktemp("replay") / "out")
    return pl.DataFrame(
        [
            {key: score[key] for key in ("p_default", "decision")}
            for score in map(json.loads, (out / "credit-scores.jsonl").read_text().splitlines())
        ]
    )


@pytest.fixture(scope="module")
def browser():
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program("chromium"))


@contextmanager
def opened(browser, bundle, width=1200):
    """The report must throw no error and fetch nothing."""
    page, problems = browser.new_page(viewport={"width": width, "height": 900}), []
    page.on("pageerror", lambda error: problems.append(error))
    page.on("console", lambda message: problems.append(message.text))
    page.on("request", lambda request: request.url.endswith("report.html") or problems.append(request.url))
    page.goto((bundle.path / "report.html").as_uri())
    yield page
    page.close()
    assert not problems


@pytest.fixture(scope="module")
def page(browser, lender):
    with opened(browser, lender[-1]) as page:
        yield page


def section(page, title):
    return page.locator("section", has=page.get_by_role("heading", name=title, exact=True))


def cells(place, table=0):
    return [row.split("\t") for row in place.locator("tbody").nth(table).inner_text().strip().splitlines()]


def share(text):
    return float(text.removesuffix("%")) / 100


def test_a_reported_cut_off_gives_its_rate_in_a_replay(page, replayed):
    rows = cells(section(page, "Cut-offs"))
    assert sum("in force" in cutoff for cutoff, *_ in rows) == 2
    for cutoff, rate, *_ in rows:
        assert (replayed["p_default"] < float(cutoff.split()[0])).mean() == pytest.approx(share(rate), abs=0.006)


def test_the_policy_in_force_splits_as_in_a_replay(page, replayed):
    place = section(page, "Policy in force")
    assert {decision: int(count.replace(",", "")) for decision, count, *_ in cells(place)} == dict(
        replayed["decision"].value_counts().rows()
    )
    assert "homeless" in place.inner_text()
    assert {"homeless", "debt_high"} <= {code for code, *_ in cells(section(page, "Reasons among declines"))}


def test_the_top_has_the_interval_the_count_and_the_warnings(page, lender):
    text, summary = section(page, "Credit model").inner_text(), lender[-1].summary["credit"]
    assert f"{summary['tested_positives']} defaults" in text
    assert f"{summary['auc_low']:.4f}"[:4] in text
    assert "calibration is off" in text
    assert "'debt', which no reason will use" in text


def test_the_benchmark_is_compared_with_and_never_read(page, lender):
    assert "old_score" not in lender[-1].model_fields
    place = section(page, "Benchmark")
    assert "higher old_score is read as safer" in place.inner_text()
    assert [name for name, *_ in cells(place)] == ["This model", "old_score"]


def test_an_age_that_the_model_may_read_is_still_compared(page):
    assert "62 and over" in section(page, "Fairness").inner_text()


def test_each_input_has_a_table_and_a_plot_that_agree(page):
    place = section(page, "Inputs")
    assert place.locator("h3").first.inner_text() == "debt"
    points = [float(row[-1]) for row in cells(place, 1)]
    assert points == sorted(points, reverse=True)
    drawn = place.get_by_label("Effect of debt").evaluate("canvas => Chart.getChart(canvas).data.datasets[0].data")
    assert drawn == pytest.approx(points, abs=0.051)
    assert [name for name, *_ in cells(section(page, "Segments"))] == ["none", "own", "rent"]


SMALLEST_CHART_TEXT = """() => Math.min(...[...document.querySelectorAll("canvas")].map(
    (canvas) => (Chart.defaults.font.size * canvas.getBoundingClientRect().width) / Chart.getChart(canvas).width))"""


def test_charts_can_be_read_on_a_phone(browser, lender):
    with opened(browser, lender[-1], PHONE_PX) as page:
        assert page.evaluate(SMALLEST_CHART_TEXT) > 11.5
        assert page.evaluate("document.documentElement.scrollWidth") <= PHONE_PX


def test_print_keeps_every_column_and_the_legends_colours(browser, lender):
    with opened(browser, lender[-1], PAPER_PX) as page:
        page.emulate_media(media="print")
        widest = "Math.max(...[...document.querySelectorAll('table')].map((t) => t.getBoundingClientRect().right))"
        assert page.evaluate(widest) <= PAPER_PX
        # A legend is in the canvas, which prints as a picture even where backgrounds are left out.
        colours = page.get_by_label("Vintage curves").evaluate(
            "canvas => Chart.getChart(canvas).legend.legendItems.map((item) => item.strokeStyle)"
        )
        assert len(set(colours)) == len(colours) > 1


def test_vintage_curves_stop_at_the_instalment_that_the_whole_cohort_has_reached():
    loans = pl.DataFrame(
        {
            "drawn_ms": [START_MS] * 40 + [START_MS + 90 * DAY_MS] * 20,
            "instalments_seen": [9] * 40 + [3] * 10 + [2] * 10,
            "overdue_period": [1, 3, 4, 4, *[None] * 36, 2, 3, *[None] * 18],
        }
    )
    assert vintage_curves(loans) == {"2020-09": (40, [0.025, 0.025, 0.05, 0.1]), "2020-12": (20, [0, 0.05])}


def test_a_small_history_is_tested_on_all_its_applicants(tmp_path):
    people = applicants(300, policy="poor").with_columns(
        period=pl.when(pl.int_range(300) < 100).then("period").otherwise(0)
    )
    dataset = dataset_of(lend(tmp_path, people))
    evaluation = evaluate(dataset, select_inputs(dataset, CreditSettings()).sample, [], CreditSettings(), 0)
    assert not evaluation.is_out_of_time
    assert len(evaluation.risk) == 300


def test_only_the_odds_of_rejects_are_multiplied():
    evaluation = evaluation_of([1, None, None], [0.2, 0.2, 0.2], credit=[1, 1, 0])
    assert assumed_outcomes(evaluation, 4) == pytest.approx([1, 0.2, 0.5])


def fairness_of(rates):
    """Each group has 100 applications, of which so many are approved."""
    dataset = evaluation_of([0] * 100 * len(rates), [], race=[group for group in rates for _ in range(100)]).tested
    return compare_groups(dataset, np.concatenate([np.arange(100) < rate for rate in rates.values()]), "mob6", "")


def test_fairness_gives_each_groups_rates():
    section, warnings = fairness_of({"a": 80, "b": 40})
    assert "80.0% (71.1% to 86.7%)" in "".join(section.blocks)
    assert "0.50 (0.39 to 0.65)" in "".join(section.blocks)
    assert warnings == ["By race, approved at under four fifths of the rate of a: b (0.50)."]


def test_those_who_state_no_group_are_not_the_measure():
    assert fairness_of({"a": 70, "b": 62, None: 90, "Unknown": 95}).warnings == []


def test_no_group_is_hidden():
    (warning,) = fairness_of(dict.fromkeys("abcdefghijk", 80) | {"z": 30}).warnings
    assert "z (0.37)" in warning


def test_the_report_says_when_xgboost_looks_better(loan_history):
    sample, random = selection_from(loan_history).sample, np.random.default_rng(0)
    labels = random.integers(2, size=400)
    weak, strong = (labels + spread * random.normal(size=400) for spread in (3, 1))
    assert "XGBoost alone looks better" in " ".join(model_warnings(sample, evaluation_of(labels, weak, strong)))
    assert "XGBoost" not in " ".join(model_warnings(sample, evaluation_of(labels, strong, weak)))
