"""The model of who will not come back."""

from dataclasses import replace

import polars as pl
import pytest

from lendstream.config import Config
from lendstream.config.labels import LabelSettings
from lendstream.history.reader import History
from lendstream.models.bundle import Bundle
from lendstream.models.dropoff.examples import read_examples
from lendstream.models.dropoff.return_model import PAUSE_MS
from lendstream.models.dropoff.return_training import as_silences, silences_in, train_returns
from lendstream.simulator.lender import simulate
from lendstream.simulator.local_replay import replay_outputs

NO_SCORES = pl.DataFrame(schema={"journey": pl.UInt32, "step": pl.Int64, "p_dropoff": pl.Float64})


@pytest.fixture(scope="module")
def unseen(tmp_path_factory):
    simulate(250, 11, folder := tmp_path_factory.mktemp("returns") / "history", days=60)
    history = History.open(folder)
    return history, read_examples(history, LabelSettings()).actions


class Listener:
    def __init__(self):
        self.silences = []

    def score(self, silences):
        self.silences += silences
        return [0.0] * len(silences)


def test_the_engine_sums_up_a_silent_journey_as_training_does(unseen):
    history, actions = unseen
    bundle = replace(Bundle("v1", {}), returns=(listener := Listener()))

    list(replay_outputs(history, bundle, Config()))

    trained_on = as_silences(silences_in(actions, NO_SCORES, [PAUSE_MS]))
    assert len(trained_on) > 100
    assert set(trained_on) <= set(listener.silences)
    # The engine also sees the journeys whose end is not known yet.
    assert len(listener.silences) < 1.15 * len(trained_on)


def test_it_picks_out_most_leavers_among_people_that_it_has_not_seen(unseen, bundle):
    silences = silences_in(unseen[1], NO_SCORES, [PAUSE_MS])

    picked = pl.Series(Bundle.load(bundle).returns.score(as_silences(silences))) >= 1 / 3

    left = pl.col("gone").max().over("journey") == 1
    journeys = silences.with_columns(left=left, picked=picked).group_by("journey").agg(pl.max("left", "picked"))
    assert journeys["left"].mean() < 0.25
    assert journeys.filter("picked")["left"].mean() > 0.6
    assert journeys.filter("left")["picked"].mean() > 0.8


def test_too_few_silences_train_no_model_and_say_so(unseen, tmp_path):
    outcome = train_returns(unseen[1].filter(pl.col("journey") < 10), NO_SCORES, Config().policy, tmp_path, 0)

    assert "will contact nobody" in outcome.notes[0]
    assert not list(tmp_path.iterdir())
