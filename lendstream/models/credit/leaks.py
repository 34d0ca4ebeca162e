"""Finds inputs that tell an outcome too well to have been known when the application was made."""

import numpy as np
import xgboost
from numpy.typing import NDArray

from lendstream.models.credit import encoding_kernels as kernels
from lendstream.models.credit.encoding_kernels import Floats
from lendstream.models.credit.input_encoder import Encoder
from lendstream.stats import Estimate, auc, auc_estimate

_LEAK_AUC = 0.95
# A value that nearly always means default, and that half of all defaults have, is as suspect.
_LEAK_PRECISION, _LEAK_RECALL = 0.98, 0.5
# With fewer of either outcome, one input among hundreds can look perfect by chance.
_LEAST_OF_EACH = 8
# No honest model of default is known to rank this well. A whole model must be above it beyond chance to lose an input.
PLAUSIBLE_AUC = 0.9
_JUDGE = {"objective": "binary:logistic", "max_depth": 6, "eta": 0.5, "max_bin": 64, "nthread": 1}
_JUDGE_TREES, _MOST_JUDGED_GOODS, _SUSPECTS = 15, 3000, 4


def leak_evidence(values: Floats, is_category: NDArray[np.bool_], labels: Floats) -> dict[int, str]:
    """The inputs that predict default suspiciously well, by column index, each with its evidence in words."""
    if min(labels.sum(), (1 - labels).sum()) < _LEAST_OF_EACH:
        return {}
    evidence = {}
    for index, bins in enumerate(kernels.to_bins(values, is_category).T):
        counts, defaults = np.bincount(bins), np.bincount(bins, labels)
        strength = held_out_auc(bins, labels)
        if not is_category[index]:
            for missing in (-kernels.BINS, kernels.BINS):
                ranked = auc(labels, np.nan_to_num(values[:, index], nan=missing))
                strength = max(strength, ranked, 1 - ranked)
        telling = defaults[(defaults >= _LEAK_PRECISION * counts) & (counts >= _LEAST_OF_EACH)].sum()
        if strength >= _LEAK_AUC:
            evidence[index] = f"alone it has an AUC of {strength:.3f}"
        elif telling >= _LEAK_RECALL * labels.sum() and labels.mean() < _LEAK_RECALL:
            evidence[index] = f"some of its values occur only in defaults, and in {telling / labels.sum():.0%} of them"
    return evidence


def joint_leak_evidence(values: Floats, encoder: Encoder, labels: Floats, known: set[int]) -> dict[int, str]:
    """Judges a whole model of the inputs that are not `known` to leak.

    While it ranks default implausibly well, the input that it loses most without is named and left out.
    """
    if min(labels.sum(), (1 - labels).sum()) < _LEAST_OF_EACH:
        return {}
    rows = np.sort(np.concatenate([_spaced(np.flatnonzero(labels == outcome)) for outcome in (0, 1)]))
    values, labels = values[rows], labels[rows]
    columns, evidence = [index for index in range(values.shape[1]) if index not in known], {}
    while len(columns) > 1:
        whole, gains = _judge(values[:, columns], labels)
        if not (whole.value >= _LEAK_AUC and whole.low >= PLAUSIBLE_AUC):
            break
        suspects = [columns[place] for place in np.argsort(-gains, kind="stable")[:_SUSPECTS]]
        rest = {each: _judge(values[:, [c for c in columns if c != each]], labels)[0].value for each in suspects}
        culprit = min(rest, key=rest.__getitem__)
        partner = encoder.inputs[next(each for each in suspects if each != culprit)].name
        evidence[culprit] = (
            f"together with others, such as {partner}, it gives an AUC of {whole.value:.3f}, "
            f"against {rest[culprit]:.3f} without it"
        )
        columns.remove(culprit)
    return evidence


def _spaced(rows: NDArray[np.intp]) -> NDArray[np.intp]:
    return rows[:: 1 + len(rows) // _MOST_JUDGED_GOODS]


def _judge(values: Floats, labels: Floats) -> tuple[Estimate, Floats]:
    """The AUC of deep trees, each half of the rows scored by the other's, and what each column gained them."""
    halves = np.argsort(labels, kind="stable").argsort() % 2 == 0
    risks, gains = np.empty(len(labels)), np.zeros(values.shape[1], np.float32)
    for half in (halves, ~halves):
        booster = xgboost.train(_JUDGE, xgboost.DMatrix(values[~half], labels[~half], nthread=1), _JUDGE_TREES)
        risks[half] = booster.inplace_predict(values[half])
        for name, gain in booster.get_score(importance_type="total_gain").items():
            gains[int(name.removeprefix("f"))] += gain
    return auc_estimate(labels, risks), gains


def presence_evidence(values: Floats, labels: Floats, target: str) -> dict[int, str]:
    """The inputs that only one outcome has, such as an approved loan's rate: they were filled in afterwards."""
    if min(labels.sum(), (1 - labels).sum()) < _LEAST_OF_EACH:
        return {}
    fewer, more = np.sort([(~np.isnan(values[labels == outcome])).mean(axis=0) for outcome in (0, 1)], axis=0)
    return {
        index: f"it is filled in for {more[index]:.0%} of one outcome of {target}, and {fewer[index]:.0%} of the other"
        for index in np.flatnonzero((fewer <= 1 - _LEAK_PRECISION) & (more >= _LEAK_RECALL)).tolist()
    }


def held_out_auc(bins: NDArray[np.uint8], labels: Floats) -> float:
    """One input's AUC, whatever its shape: each half of the rows is scored by the other half's rate in its bin."""
    halves = np.argsort(labels, kind="stable").argsort() % 2 == 0
    rates = np.empty(len(labels))
    for half in (halves, ~halves):
        defaults = np.bincount(bins[~half], labels[~half], kernels.BINS + 1)
        counts = np.bincount(bins[~half], minlength=kernels.BINS + 1)
        rates[half] = ((defaults + labels.mean()) / (counts + 1))[bins[half]]
    return auc(labels, rates)
