import numpy as np
import polars as pl
import pytest
import torch
from msgspec.structs import replace
from scipy.special import expit
from sklearn.metrics import roc_auc_score

from lendstream.config import Config
from lendstream.errors import UserError
from lendstream.models.dropoff.calibration import Calibration
from lendstream.models.dropoff.examples import read_examples
from lendstream.models.dropoff.vocabulary import choose_vocabulary
from lendstream.times import DAY_MS
from tests.models.dropoff.forms import START_MS, form_journeys, history_of, score_journeys

UNSEEN = form_journeys(2000, seed=5)


def third_step_scores(scorer, journeys=UNSEEN):
    return np.array(score_journeys(scorer, [events[:3] for events, _ in journeys])[1][2::3])


def test_unseen_journeys_are_ranked_well_and_get_true_probabilities(scorer):
    scores, dropped = third_step_scores(scorer), np.array([dropped for _, dropped in UNSEEN])
    assert roc_auc_score(dropped, scores) > 0.85
    for group in np.array_split(scores.argsort(), 3):
        assert scores[group].mean() == pytest.approx(dropped[group].mean(), abs=0.07)


def test_actions_gaps_and_attributes_each_move_the_score(scorer):
    def score(action="income", gap_ms=3000, amount=500, device="desktop"):
        first = replace(UNSEEN[0][0][0], action="name", attributes={"amount": amount, "device": device})
        later = [replace(first, action=action, time=first.time + gap_ms * step, attributes=None) for step in (1, 2)]
        return score_journeys(scorer, [[first, *later]])[1][-1]

    for change in ({"action": "error"}, {"gap_ms": 90_000}, {"amount": 5500}, {"device": "phone"}):
        assert score(**change) > 1.5 * score(), change


@pytest.mark.parametrize("settings", [{"class_weight": 5.96}, {"label_smoothing": 0.3}])
def test_weights_and_smoothing_change_the_fit_but_leave_probabilities_true(train, scorer, settings):
    scores = third_step_scores(train(form_journeys(900), **settings).scorer)
    assert np.abs(scores - third_step_scores(scorer)).max() > 0.01
    assert scores.mean() == pytest.approx(np.mean([dropped for _, dropped in UNSEEN]), abs=0.04)


def test_calibration_follows_the_step_and_covers_steps_it_never_saw():
    random = np.random.default_rng(0)
    steps, logits = random.integers(1, 21, 60_000), random.normal(size=60_000)
    truth = expit((0.5 + steps / 20) * logits + 1 - steps / 10)
    calibration = Calibration.fit(steps, logits, (random.random(len(truth)) < truth).astype(float))
    assert np.abs(calibration.probabilities(steps, logits) - truth).mean() < 0.01
    assert calibration.probabilities(np.array([30]), np.zeros(1)) == pytest.approx(expit(-1), abs=0.05)


def test_the_same_data_and_seed_give_the_same_files_and_report(train):
    def run(seed, threads):
        torch.set_num_threads(threads)
        trained = train(form_journeys(150), seed=seed)
        files = {path.name: path.read_bytes() for path in trained.folder.iterdir()}
        return files, trained.outcome.sections, trained.outcome.summary, trained.outcome.scores.tolist()

    threads = torch.get_num_threads()
    other, first, again = run(1, 1), run(0, 2), run(0, threads)
    assert first == again
    assert first[0] != other[0]


def test_protected_attributes_and_identifiers_stay_out_of_the_model(trained):
    vocabulary = trained.scorer.vocabulary
    assert [*vocabulary.numbers, *vocabulary.categories] == ["amount", "device"]
    assert trained.outcome.notes == [
        "The drop-off model leaves out gender as protected or excluded.",
        "The drop-off model leaves out session as too rare or too weak a sign of leaving.",
    ]


@pytest.mark.parametrize(("name", "message"), [("gender", "protected"), ("amont", r"\(amount, .*found 'amont'")])
def test_asking_for_an_attribute_that_cannot_be_read_is_refused(train, name, message):
    with pytest.raises(UserError, match=message):
        train(form_journeys(100), attributes=[name])


def test_the_most_telling_of_many_attributes_are_chosen(tmp_path):
    journeys, random = form_journeys(400), np.random.default_rng(0)
    for events, dropped in journeys:
        signs = {f"sign {index}": random.normal(dropped * index / 2) for index in range(10)}
        events[0].attributes = signs | {"^only when set.*$": True if dropped else None, "constant": 1e300}
    steps = read_examples(history_of(tmp_path, journeys), Config().labels).steps
    vocabulary, _ = choose_vocabulary(steps, None, lambda name: False)
    assert sorted(vocabulary.numbers) == [f"sign {index}" for index in range(3, 10)]
    assert vocabulary.categories == {"^only when set.*$": [True]}


def test_journeys_of_one_identical_action_get_the_base_rate(train):
    journeys = [
        ([replace(events[0], action="open", attributes=None)], index % 4 == 0)
        for index, (events, _) in enumerate(UNSEEN[:600])
    ]
    scores = score_journeys(train(journeys).scorer, [events for events, _ in UNSEEN[:50]])[1]
    assert np.mean(scores) == pytest.approx(0.25, abs=0.05)


@pytest.mark.parametrize(
    ("journeys", "reason"),
    [
        (
            [([replace(events[0], application_id=None)], True) for events, _ in UNSEEN[:50]],
            "no journey has a known end",
        ),
        ([(events, False) for events, _ in UNSEEN[:50]], "has 0 and 50"),
        ([(events, True) for events, _ in UNSEEN[:50]], "has 50 and 0"),
        ([(events, index < 11) for index, (events, _) in enumerate(UNSEEN[:50])], "at least 12 .* has 11 and 39"),
        ([], "no journey has a known end"),
    ],
)
def test_too_little_to_learn_from_gives_no_model_and_says_why(train, journeys, reason):
    trained = train(journeys)
    assert not trained.outcome.trained and not trained.folder.exists()
    assert pl.Series(trained.outcome.notes).str.contains(reason).any()


def test_the_smallest_history_that_is_allowed_trains(train):
    trained = train([(events, index < 12) for index, (events, _) in enumerate(UNSEEN[:24])])
    assert all(0 < score < 1 for score in third_step_scores(trained.scorer))


def test_journeys_that_may_still_finish_are_left_out(tmp_path):
    recent = [replace(event, time=START_MS + 399 * DAY_MS) for event in UNSEEN[20][0]]
    examples = read_examples(history_of(tmp_path, [*UNSEEN[:20], (recent, True)]), Config().labels)
    assert examples.journeys["length"].to_list() == [len(events) for events, _ in UNSEEN[:20]]
    assert len(examples.steps) == sum(len(events[:30]) for events, _ in UNSEEN[:20])
    assert "Left out 1 journeys" in examples.notes[0]
