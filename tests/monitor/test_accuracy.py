import json
from dataclasses import replace

import polars as pl
import pytest
from sklearn.metrics import brier_score_loss, roc_auc_score

from lendstream.config.labels import LabelSettings
from lendstream.history.journeys import journey_ends
from lendstream.history.labels import credit_labels
from lendstream.models.bundle import Bundle
from lendstream.services.monitor.hosts import add_replay
from lendstream.times import DAY_MS, now_ms
from tests.support.monitoring import ALL_MATURE_MS, START_MS, Loan, feed, plain_bundle


def by_target(assessment):
    return {one.target: one for one in assessment.accuracy}


def loans(numbers, time_ms=None, bundle="b"):
    """Every fourth goes overdue in its first instalment, and has the highest score."""
    for number in numbers:
        loan, is_bad = Loan(number, time_ms), number % 4 == 0
        yield loan.application()
        yield loan.score(bundle=bundle, targets=dict.fromkeys(("mob1", "mob6"), 0.8 if is_bad else 0.2))
        yield loan.outcome("drawn")
        if is_bad:
            yield loan.outcome("overdue", days=60, period=1)


def test_a_replay_is_judged_as_its_history_would_label_it(new_monitor, bundle, newcomers):
    history, outputs = newcomers
    monitor = new_monitor(Bundle.load(bundle))
    add_replay(monitor, history, outputs)
    scores = [json.loads(line) for line in (outputs / "credit-scores.jsonl").open()]
    labels = credit_labels(history, LabelSettings()).table
    joined = labels.join(
        pl.DataFrame([{"application_id": one["application_id"], **one["targets"]} for one in scores]),
        on="application_id",
        suffix="_score",
    )
    for target in "credit", "mob6":
        label, score = joined.select(target, f"{target}_score").drop_nulls()
        found = by_target(monitor.latest)[target]
        assert (found.rows, found.auc, found.brier, found.predicted_rate, found.observed_rate) == pytest.approx(
            (len(label), roc_auc_score(label, score), brier_score_loss(label, score), score.mean(), label.mean())
        )
    dropped = journey_ends(history, LabelSettings()).collect()["dropped"]
    assert by_target(monitor.latest)["dropoff"].observed_rate == pytest.approx(dropped.mean(), abs=0.02)
    funnel = monitor.latest.funnels[-1]
    assert funnel.with_journey[:2] == [len(dropped), (~dropped).sum()]
    totals = [sum(pair) for pair in zip(funnel.with_journey, funnel.without_journey, strict=True)]
    drawn = history.scan("outcomes").filter(outcome="drawn").collect()
    assert totals[1:] == [len(labels), labels["credit"].sum(), len(drawn)]


def test_early_defaults_wait_for_their_cohort(new_monitor):
    monitor = new_monitor()
    assert not feed(monitor, loans(range(100)), START_MS + 59 * DAY_MS).accuracy
    assert by_target(feed(monitor, [], START_MS + 209 * DAY_MS)).keys() == {"mob1"}
    found = by_target(feed(monitor, [], START_MS + 211 * DAY_MS))["mob6"]
    assert (found.rows, found.auc, found.observed_rate) == (100, 1, 0.25)
    assert found.predicted_rate == pytest.approx(0.35)
    assert found.calibration == [pytest.approx((0.2, 0)), pytest.approx((0.8, 1))]
    assert found.calibration_error == pytest.approx(0.2)


def test_prompt_draws_and_submissions_wait_for_their_cohort(new_monitor):
    def half_go_on(numbers, time_ms):
        for number in numbers:
            offer, journey = Loan(number, time_ms), Loan(number + 1000, time_ms)
            yield from (offer.application(), offer.score(targets={"draw_30": 0.5}), offer.outcome("approved"))
            yield from journey.steps()
            if number % 2:
                yield from (offer.outcome("drawn"), journey.application())

    young_ms = START_MS + 100 * DAY_MS
    pairs = [*half_go_on(range(40), START_MS), *half_go_on(range(40, 80), young_ms)]
    found = by_target(feed(new_monitor(), pairs, young_ms + DAY_MS))
    assert {name: (one.rows, one.observed_rate) for name, one in found.items()} == {
        "draw_30": (40, 0.5),
        "dropoff": (40, 0.5),
    }


def test_a_lenders_own_horizon_and_days_past_due_are_judged(new_monitor):
    def late_in_instalment_9(number):
        loan, days_late = Loan(number), (120, "30", None, None)[number % 4]
        risk = 0.8 if days_late == 120 else 0.2
        yield from (loan.application(), loan.score(p_default=risk, targets={"mob6": 0.1, "mob12": risk}))
        yield loan.outcome("drawn")
        if days_late:
            yield loan.outcome("overdue", days=400, period=9, attributes={"days_past_due": days_late})

    monitor = new_monitor(replace(plain_bundle(), labels=LabelSettings(horizon=12, days_past_due=90)))
    pairs = [pair for number in range(100) for pair in late_in_instalment_9(number)]
    assert not feed(monitor, pairs, START_MS + 449 * DAY_MS).accuracy
    (found,) = feed(monitor, [], START_MS + 451 * DAY_MS).accuracy
    assert (found.target, found.meaning) == ("mob12", "90 days past due by instalment 12")
    assert (found.rows, found.auc, found.observed_rate) == (100, 1, 0.25)


def test_undated_defaults_are_not_given_a_horizon(new_monitor):
    pairs = [
        (topic, {key: value for key, value in each.items() if key != "period"}) for topic, each in loans(range(100))
    ]
    (found,) = feed(new_monitor(), pairs, ALL_MATURE_MS).accuracy
    assert found.meaning == "overdue at any time in the loan's life"


def test_each_bundle_is_judged_on_its_own_scores(new_monitor):
    pairs = [*loans(range(60), bundle="old"), *loans(range(60, 100), bundle="new")]
    found = feed(new_monitor(), pairs, ALL_MATURE_MS).accuracy
    assert [(one.bundle, one.rows) for one in found if one.target == "mob6"] == [("new", 40), ("old", 60)]


def test_an_event_from_the_future_matures_nothing(new_monitor):
    monitor, today_ms = new_monitor(), now_ms()
    found = feed(monitor, [*loans(range(100), today_ms - 61 * DAY_MS), Loan(0, today_ms).outcome("repaid", days=900)])
    assert by_target(found).keys() == {"mob1"}
    assert monitor.skipped["outcomes"] == 1
