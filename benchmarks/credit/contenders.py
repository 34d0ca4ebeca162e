"""Every model in the tables. Each gives its test probabilities, and the held-out loss by which it is tuned."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from itertools import product

import numpy as np
import torch
from scipy.special import expit
from sklearn.linear_model import LogisticRegression

from benchmarks.credit.networks import Aitm, Mlp, Mmoe
from benchmarks.credit.trials import Trial
from lendstream.models.credit.description import DEFAULT, DRAW
from lendstream.models.credit.logistic import log_loss
from lendstream.models.credit.msis import Msis
from lendstream.models.credit.recipes import Recipe, fit_baseline, fit_msis
from lendstream.models.credit.sample import FOLDS
from lendstream.models.credit.scorecard import teach_scorecard
from lendstream.models.credit.train_loop import Loss, Objective, Schedule, outputs_of, train_network
from lendstream.models.credit.trees import fit_trees

PAPER_GAMMA = 6e-4
_PAPER = Objective(gamma=PAPER_GAMMA, sums_entropy=True)
_NO_ENTROPY = Objective()
_CONFIDENT_SHARE = 0.25
_SAMPLING = {"subsample": 0.8, "colsample_bytree": 0.7}
_TREE_GRID = [{"max_depth": depth, "min_child_weight": weight} for depth, weight in product((2, 3, 5), (1, 10))]
_NETWORK_GRID = [{"learning_rate": rate, "weight_decay": decay} for rate, decay in product((0.003, 0.01), (0.1, 1, 5))]


@dataclass(frozen=True)
class Contender:
    fit: Callable[[Trial, dict], tuple[np.ndarray, float]]
    grid: list[dict]
    tuned_as: str | None = None
    """The contender whose settings it takes."""


def _default_only(stages):
    return {DEFAULT: ["mob6"]}


def _one_target_per_stage(stages):
    return {stage: targets[-1:] for stage, targets in stages.items()}


def _no_draw_stage(stages):
    return {stage: targets for stage, targets in stages.items() if stage != DRAW}


def _boost(trial, settings, labels=None):
    sample = replace(trial.sample, stages=_default_only(trial.sample.stages))
    if labels is not None:
        sample = replace(sample, labels={"mob6": labels})
    task = sample.task(DEFAULT, len(sample.values))
    trees = fit_trees(
        sample, task, task.offsets + task.base, shaped=False, overrides={**_SAMPLING, "seed": trial.seed, **settings}
    )
    scored = ~np.isnan(trees.held_out)
    loss = log_loss(task.base + trees.held_out[scored], task.labels[scored])
    return lambda values: expit(task.base + trees.margins(values)), loss


def _xgboost(trial, settings):
    predict, loss = _boost(trial, settings)
    return predict(trial.test_values), loss


def _ceiling(trial, settings):
    predict, loss = _boost(trial, settings, trial.hidden_labels)
    return predict(trial.test_values), loss


def _random_loans(trial, settings):
    """Learns from as many loans as the lender had, but drawn at random from all applicants."""
    loans = np.count_nonzero(~np.isnan(trial.sample.target("mob6")))
    drawn = np.random.default_rng(trial.seed).permutation(len(trial.hidden_labels)) < loans
    predict, loss = _boost(trial, settings, np.where(drawn, trial.hidden_labels, np.nan))
    return predict(trial.test_values), loss


def _optbinning(trial, _settings):
    """The usual scorecard: monotone bins, weights of evidence and a logistic regression, on the drawn loans."""
    from optbinning import BinningProcess, Scorecard

    columns = [item.column for item in trial.sample.encoder.inputs]
    texts = [item.column for item in trial.sample.encoder.inputs if item.kind != "number"]
    labels = trial.sample.target("mob6")
    known = ~np.isnan(labels)
    card = Scorecard(BinningProcess(columns, categorical_variables=texts), LogisticRegression(max_iter=1000))
    loans = trial.sample.table.select(columns).filter(known).to_pandas()
    card.fit(loans, labels[known].astype(int), metric_missing="empirical")
    return card.predict_proba(trial.test_inputs.select(columns).to_pandas())[:, 1], 0.0


def _self_learning(trial, settings):
    """Labels the safest and the riskiest of the unlabelled, in the proportion that the first model expects."""
    labels = trial.sample.target("mob6").copy()
    unlabelled = np.flatnonzero(np.isnan(labels))
    first, loss = _boost(trial, settings)
    risk = first(trial.sample.values)[unlabelled]
    order, confident = unlabelled[risk.argsort()], _CONFIDENT_SHARE * len(unlabelled)
    expected_rate = risk.sum() / max(len(risk), 1)
    labels[order[: round(confident * (1 - expected_rate))]] = 0
    labels[order[::-1][: round(confident * expected_rate)]] = 1
    return _boost(trial, settings, labels)[0](trial.test_values), loss


def _network(trial, settings, build=Msis, stages=dict, objective=_NO_ENTROPY):
    sample = replace(trial.sample, stages=stages(trial.sample.stages))
    network = build(len(sample.encoder.sources), sample.stages, FOLDS, torch.Generator().manual_seed(trial.seed))
    base = sample.base_log_odds()[-1]
    loss = Loss(sample, np.full(len(sample.values), base), objective)
    held_out = train_network(network, sample, loss, Schedule(**settings), trial.seed)
    return expit(base + outputs_of(network, sample.encoder, trial.test_values)[:, -1].mean(dim=0).numpy()), held_out


def _ours(trial, _settings, stages=dict, approval_path=True, as_scorecard=False, **changes):
    sample = replace(trial.screened, stages=stages(trial.sample.stages))
    model = fit_msis(fit_baseline(sample, approval_path=approval_path), trial.seed, Recipe(**changes))
    if as_scorecard:
        model = teach_scorecard(model, sample, trial.settings.points)
    return model.predict(model.encoder.values_of_table(trial.test_inputs))["mob6"], 0.0


def _rival(**choices) -> Contender:
    return Contender(partial(_network, **choices), _NETWORK_GRID)


def _plain_but(**changes) -> Contender:
    return Contender(partial(_network, **{"objective": _PAPER, **changes}), _NETWORK_GRID, tuned_as=PLAIN)


def _ours_but(**changes) -> Contender:
    return Contender(partial(_ours, **changes), [{}])


XGBOOST, CEILING, PLAIN, OURS = "XGBoost", "XGBoost given every outcome", "Plain MSIS", "Lendstream"
RANDOM_LOANS = Contender(_random_loans, [{}])
_TARGETS = {
    XGBOOST: Contender(_xgboost, _TREE_GRID),
    OURS: _ours_but(),
    CEILING: Contender(_ceiling, _TREE_GRID),
}
STUDIES = {
    "targets": _TARGETS,
    "scorecards": {
        "optbinning": Contender(_optbinning, [{}]),
        "Lendstream's scorecard": _ours_but(as_scorecard=True),
        OURS: _TARGETS[OURS],
    },
    "rivals": {
        XGBOOST: _TARGETS[XGBOOST],
        "MLP": _rival(build=Mlp, stages=_default_only),
        "MLP with entropy": _rival(build=Mlp, stages=_default_only, objective=_PAPER),
        "Self-learning XGBoost": Contender(_self_learning, _TREE_GRID, tuned_as=XGBOOST),
        "MMOE": _rival(build=Mmoe),
        "AITM": _rival(build=Aitm),
        PLAIN: _rival(objective=_PAPER),
        **_TARGETS,
    },
    "ablations": {
        PLAIN: _rival(objective=_PAPER),
        "One target per stage": _plain_but(stages=_one_target_per_stage),
        "No entropy term": _plain_but(objective=_NO_ENTROPY),
        "No draw stage": _plain_but(stages=_no_draw_stage),
    },
    "sweeps": {
        PLAIN: _rival(objective=_PAPER),
        **{f"Embedding size {size}": _plain_but(build=partial(Msis, size=size)) for size in (2, 4, 16, 24)},
        **{f"Gamma {gamma:g}": _plain_but(objective=replace(_PAPER, gamma=gamma)) for gamma in (6e-5, 6e-3, 6e-2)},
    },
    "ours": {
        OURS: _TARGETS[OURS],
        "Ours, no path from approval": _ours_but(approval_path=False),
        "Ours, one target per stage": _ours_but(stages=_one_target_per_stage),
        "Ours, no network": _ours_but(parts=("linear", "trees")),
        "Ours, no trees": _ours_but(parts=("linear", "network")),
        **{f"Ours, mean entropy at {gamma:g}": _ours_but(objective=Objective(gamma=gamma)) for gamma in (0.03, 0.3)},
    },
}
"""Each study's first contender is the baseline of its paired intervals."""
