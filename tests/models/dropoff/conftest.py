from types import SimpleNamespace

import pytest

from lendstream.config import Config
from lendstream.models.dropoff.dropoff_scorer import DropoffScorer
from lendstream.models.dropoff.dropoff_training import train_dropoff
from tests.models.dropoff.forms import form_journeys, history_of


@pytest.fixture(scope="session")
def train(tmp_path_factory):
    def run(journeys, interventions=(), seed=0, **settings):
        folder = tmp_path_factory.mktemp("dropoff")
        history = history_of(folder / "history", journeys, interventions)
        outcome = train_dropoff(history, Config.model_validate({"dropoff": settings}), folder / "model", seed)
        scorer = DropoffScorer.load(folder / "model") if outcome.trained else None
        return SimpleNamespace(history=history, folder=folder / "model", outcome=outcome, scorer=scorer)

    return run


@pytest.fixture(scope="session")
def trained(train):
    return train(form_journeys(900))


@pytest.fixture(scope="session")
def scorer(trained):
    return trained.scorer


@pytest.fixture(scope="session")
def other_scorer(train):
    """Differs in vocabulary, size and attributes."""
    return train(form_journeys(300, seed=1, pages=("bank", "selfie")), units=7, attributes=["device"]).scorer
