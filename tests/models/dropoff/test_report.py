import re

import numpy as np
import polars as pl
import pytest
from msgspec.structs import replace

from lendstream.config import Config
from lendstream.config.policy import Policy
from lendstream.models.dropoff.accuracy_report import auc, calibration_error
from lendstream.models.dropoff.examples import read_examples
from lendstream.models.dropoff.exploration_report import exploration_section
from lendstream.models.dropoff.threshold_report import closing_actions, threshold_sections
from lendstream.reports import render_report
from tests.models.dropoff.forms import form_journeys, history_of


def table_rows(*sections):
    rows = re.findall(r"<tr>(.*?)</tr>", render_report("", sections))
    return [re.findall(r"<td[^>]*>(.*?)</td>", row) for row in rows]


def test_a_shared_label_counts_as_part_leaver_and_part_finisher():
    shared = pl.DataFrame({"label": [0.0, 0.5, 1], "p_dropoff": [0.1, 0.5, 0.7]})
    whole = pl.DataFrame({"label": [0.0, 0, 0, 1, 1, 1], "p_dropoff": [0.1, 0.1, 0.5, 0.5, 0.7, 0.7]})
    assert auc(shared) == pytest.approx(auc(whole)) == pytest.approx(8.5 / 9)
    assert calibration_error(shared) == pytest.approx((0.1 + 0 + 0.3) / 3)


def test_contacts_count_once_a_journey_from_the_rules_step_and_before_closing_actions():
    journeys = [
        (1.0, "aaaa", [0.1, 0.1, 0.3, 0.6]),  # contacted
        (1.0, "aaa", [0.9, 0.9, 0.1]),  # high only before the rule's step
        (1.0, "aaza", [0.1, 0.1, 0.9, 0.9]),  # high only from the closing action on
        (0.0, "aaa", [0.1, 0.1, 0.3]),  # contacted needlessly
        (0.0, "a", [0.9]),
    ]
    rows = [
        (journey, step, action, label, score)
        for journey, (label, actions, scores) in enumerate(journeys)
        for step, (action, score) in enumerate(zip(actions, scores, strict=True), 1)
    ]
    validation = pl.DataFrame(rows, ["journey", "step", "action", "label", "p_dropoff"], orient="row")
    contacts, weights = threshold_sections(validation, ["z"], Policy())
    assert ["25.0%", "40.0%", "50.0%", "33.3%", "dropoff_risk"] in table_rows(contacts)
    assert ["1.00", "50.0%", "1", "2", "0", "2", "100.0%", "33.3%"] in table_rows(weights)
    assert ["3.06", "24.6%", "1", "2", "1", "1", "50.0%", "33.3%"] in table_rows(weights)


def test_only_actions_near_the_end_that_give_the_outcome_away_are_closing(tmp_path):
    journeys = form_journeys(300)
    for events, dropped in journeys:
        events[-1].action = "<b>cancel</b>" if dropped else "sign"
        if len(events) > 30:
            events[0].action = "far from the end"
    journeys = [(events, dropped and len(events) < 30) for events, dropped in journeys]
    examples = read_examples(history_of(tmp_path, journeys), Config().labels)
    assert closing_actions(examples) == ["<b>cancel</b>", "sign"]
    assert "&lt;b&gt;cancel" in (page := render_report("", [exploration_section(examples)])) and "<b>" not in page


def test_the_exploration_compares_leavers_with_finishers(tmp_path):
    journeys = [
        (
            [
                replace(
                    events[0], event_id=f"{path}{index}-{step}", action=action, time=events[0].time + 120_000 * step
                )
                for step, action in enumerate(path)
            ],
            len(path) < 5,
        )
        for index, (path, (events, _)) in enumerate(
            zip(["abcde", "abcde", "ab", "axcd"], form_journeys(4), strict=True)
        )
    ]
    rows = table_rows(exploration_section(read_examples(history_of(tmp_path, journeys), Config().labels)))
    assert ["Finishers", "2", "5", "8.0 minutes", "0.0%", "0.0%"] in rows
    assert ["Leavers", "2", "3", "4.0 minutes", "0.0%", "50.0%"] in rows


def test_the_reported_accuracy_does_not_come_from_memorised_journeys(train):
    # Labels are unrelated to the journeys, but each journey's amount is its own.
    random = np.random.default_rng(1)
    journeys = [(events[:8], random.random() < 0.3) for events, _ in form_journeys(600)]
    outcome = train(journeys, attributes=["amount", "device"]).outcome
    assert outcome.summary["auc"] == pytest.approx(0.5, abs=0.08)
    assert outcome.scores.std() < 0.05
