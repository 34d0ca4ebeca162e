import pytest

import lendstream as ls

CONFIG = {
    "fields": {"income": {"missing": [-999]}},
    "features": {
        "clicks": {"aggregate": "count", "window": "30d"},
        "large": {"aggregate": "count", "window": "90d", "where": {"amount": {"above": 100}}},
        "last_action": {"aggregate": "last", "field": "action", "window": "30d"},
        "idle": {"aggregate": "since_last", "window": "90d", "where": {"action": "deposit"}},
        "share": {"ratio": ["large", "clicks"]},
        "burden": {"expression": "amount / income"},
        "hour": {"expression": "EXTRACT(HOUR FROM time)"},
    },
}


@pytest.fixture(scope="session")
def config():
    return CONFIG


@pytest.fixture(scope="session")
def table(history):
    return ls.training_table(history, CONFIG)


@pytest.fixture
def without_dropoff(monkeypatch):
    """Spares the time that the drop-off model takes to train, by showing it a history with no events."""
    from lendstream.models import training

    train = training.train_dropoff
    monkeypatch.setattr(training, "train_dropoff", lambda history, *rest: train(history.before(0), *rest))
