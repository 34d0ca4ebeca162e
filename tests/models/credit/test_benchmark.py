import numpy as np
import pytest

from benchmarks.credit.contenders import CEILING, STUDIES
from benchmarks.credit.trials import make_trial
from lendstream.stats import auc
from tests.models.credit.loans import applicants, config_of, lend


@pytest.fixture(scope="module")
def trial(tmp_path_factory):
    history = lend(tmp_path_factory.mktemp("rivals"), applicants(1500, policy="poor"))
    return make_trial(str(history.path), 0, config_of(), None)


@pytest.mark.parametrize("name", [name for name in STUDIES["rivals"] if name != CEILING])
def test_every_rival_learns(trial, name):
    contender = STUDIES["rivals"][name]
    risk, _ = contender.fit(trial, contender.grid[-1])
    assert np.all((risk > 0) & (risk < 1))
    assert auc(trial.test_labels, risk) > 0.7
