"""One small simulated lender, and a bundle trained on it, shared by all test processes."""

import fcntl
import os

import pytest


@pytest.fixture(scope="session")
def shared_folder(tmp_path_factory):
    base = tmp_path_factory.getbasetemp()
    return base.parent if "PYTEST_XDIST_WORKER" in os.environ else base


def _once(path, make):
    with open(f"{path}.lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not path.exists():
            make()
    return path


@pytest.fixture(scope="session")
def history(shared_folder):
    from lendstream.simulator.lender import simulate

    path = shared_folder / "history"
    return _once(path, lambda: simulate(600, 7, path))


@pytest.fixture(scope="session")
def bundle(shared_folder, history):
    from lendstream.config import Config
    from lendstream.history.reader import History
    from lendstream.models.training import train_bundle

    path = shared_folder / "bundle"
    return _once(path, lambda: train_bundle(History.open(history), Config(), path))
