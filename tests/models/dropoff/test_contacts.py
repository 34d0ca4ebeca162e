import numpy as np
import polars as pl
import pytest

from lendstream.models.dropoff.examples import uncontacted_labels
from tests.models.dropoff.forms import form_journeys, score_journeys


def labels_of(*groups):
    """Each group is a count, whether it dropped off, and its status."""
    rows = [(dropped, status == "send", status == "holdout") for count, dropped, status in groups for _ in range(count)]
    labels, notes = uncontacted_labels(pl.DataFrame(rows, ["dropped", "contacted", "held_out"], orient="row"))
    return labels.to_list(), " ".join(notes)


def test_contacted_journeys_get_the_holdouts_drop_off_rate():
    labels, note = labels_of(
        (20, True, "send"), (80, False, "send"), (20, True, "holdout"), (20, False, "holdout"), (5, False, None)
    )
    assert labels == pytest.approx([1] * 20 + [30 / 80] * 80 + [1] * 20 + [0] * 25)
    assert "20.0% of 100 contacted journeys dropped off, against 50.0% of 40" in note


def test_a_contact_that_did_not_help_changes_no_label():
    labels, _ = labels_of((60, True, "send"), (40, False, "send"), (20, True, "holdout"), (20, False, "holdout"))
    assert set(labels) == {0, 1}


def test_without_a_holdout_labels_stand_and_the_note_says_so():
    labels, note = labels_of((20, True, "send"), (80, False, "send"), (3, True, "holdout"))
    assert sum(labels) == 23
    assert "only 3 were held out" in note


def test_retraining_after_a_campaign_still_sees_the_risk_that_the_campaign_removed(train):
    random, journeys, interventions = np.random.default_rng(0), [], []
    for events, dropped in form_journeys(1500):
        if events[0].attributes["device"] == "phone":
            interventions.append((events, "holdout" if random.random() < 0.2 else "send"))
            dropped &= interventions[-1][1] == "holdout" or random.random() < 0.3
        journeys.append((events, bool(dropped)))
    on_phones = [pair for pair in form_journeys(3000, seed=5) if pair[0][0].attributes["device"] == "phone"]

    def mean_score(trained):
        return np.mean(score_journeys(trained.scorer, [events[:1] for events, _ in on_phones])[1])

    left_alone = np.mean([dropped for _, dropped in on_phones])
    assert mean_score(train(journeys, interventions)) == pytest.approx(left_alone, abs=0.08)
    assert mean_score(train(journeys)) < left_alone - 0.2
