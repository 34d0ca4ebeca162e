import math

import numpy as np
import pytest
from sklearn.metrics import roc_auc_score

from lendstream.stats import auc, ks

RANDOM = np.random.default_rng(0)
SHARES, TIED_SCORES = RANDOM.random(300), RANDOM.integers(10, size=300) / 10


@pytest.mark.parametrize("dtype", [bool, np.int8, np.float32])
def test_auc_counts_a_tie_as_half(dtype):
    labels = (SHARES < TIED_SCORES).astype(dtype)
    assert auc(labels, TIED_SCORES) == pytest.approx(roc_auc_score(labels, TIED_SCORES), abs=1e-12)


def test_a_share_counts_as_part_of_each_outcome():
    sides, weights = np.repeat([1, 0], 300), np.concatenate([SHARES, 1 - SHARES])
    expected = roc_auc_score(sides, np.tile(TIED_SCORES, 2), sample_weight=weights)
    assert auc(SHARES, TIED_SCORES) == pytest.approx(expected, abs=1e-12)


@pytest.mark.parametrize("labels", [[], [0, 0], [1, 1]])
def test_one_outcome_has_no_ranking(labels):
    assert all(math.isnan(measure(np.array(labels), TIED_SCORES[: len(labels)])) for measure in (auc, ks))
