import numpy as np
import polars as pl
import pytest
import torch
from scipy.stats import ks_2samp
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import roc_auc_score

from lendstream import stats
from lendstream.models.credit.logistic import Logistic
from lendstream.models.credit.msis import Msis
from lendstream.models.credit.recipes import fit_baseline, fit_msis
from lendstream.models.credit.sample import FOLDS, assign_folds
from lendstream.models.credit.train_loop import Loss, Objective
from tests.models.credit.loans import applicants, fit_with, lend, score, selection_from, values_of


def risks(bundle, people):
    return np.array([result.p_default for result in score(bundle, people)])


def test_msis_ranks_everyone_nearly_as_the_truth_does_and_better_than_xgboost(msis_bundle, xgboost_bundle, newcomers):
    defaults = (newcomers["period"] > 0).to_numpy()
    ours = roc_auc_score(defaults, risks(msis_bundle, newcomers))
    assert ours > roc_auc_score(defaults, newcomers["risk"]) - 0.02
    assert ours > roc_auc_score(defaults, risks(xgboost_bundle, newcomers)) + 0.02


def test_probabilities_are_calibrated(msis_bundle, newcomers):
    approved = newcomers.filter("approved")
    assert risks(msis_bundle, approved).mean() == pytest.approx(approved["risk"].mean(), rel=0.2)
    results = score(msis_bundle, newcomers)
    assert np.mean([result.p_approve for result in results]) == pytest.approx(0.6, abs=0.03)
    assert np.mean([result.p_draw for result in results]) == pytest.approx(0.75, abs=0.03)
    assert np.mean([result.targets["draw_30"] for result in results]) == pytest.approx(0.6, abs=0.03)


def fitted_risks(history, people):
    model = fit_with(history)
    return model.predict(values_of(model, people))["mob6"]


def test_rejects_do_not_look_safe_on_average_over_lenders(tmp_path, newcomers):
    """With some 60 defaults, one lender's luck moves the estimate by a sixth either way."""
    rejected = newcomers.filter(~pl.col("approved"))
    predicted = [fitted_risks(lend(tmp_path / str(seed), applicants(4000, seed)), rejected) for seed in range(3)]
    assert 0.7 < np.mean(predicted) / rejected["risk"].mean() < 1.3


def test_p_approve_follows_the_latest_policy(tmp_path):
    people = applicants(4000).with_columns(pl.col("approved") & ((pl.int_range(4000) < 2000) | (pl.col("noise") > 0)))
    sample = selection_from(lend(tmp_path, people, ["debt", "income"], kinds=("approved", "rejected"))).sample
    assert fit_msis(fit_baseline(sample), 0).predict(sample.values)["credit"].mean() == pytest.approx(0.3, abs=0.03)


def test_a_poor_old_policy_is_not_copied(tmp_path, newcomers):
    defaults = (newcomers["period"] > 0).to_numpy()
    ours = roc_auc_score(defaults, fitted_risks(lend(tmp_path, applicants(4000, policy="poor")), newcomers))
    assert ours > roc_auc_score(defaults, newcomers["risk"]) - 0.02


def test_the_corridor_runs_only_forwards():
    stages = {"approval": ["credit"], "draw": ["draw_30", "draw_90"], "default": ["mob1", "mob3", "mob6"]}
    network = Msis(5, stages, 2, torch.Generator().manual_seed(0))
    outputs = network(torch.randn(9, 5))
    towers = [stage.towers.weight for stage in network.stages]

    def reads(target):
        gradients = torch.autograd.grad(outputs[:, target].sum(), towers, retain_graph=True)
        return [bool(gradient.any()) for gradient in gradients]

    assert [reads(0), reads(1), reads(5)] == [[True, False, False], [True, True, False], [True, True, True]]


def test_unlabelled_rows_count_only_through_the_entropy_term(loan_history):
    sample = selection_from(loan_history).sample
    rows = np.arange(200)

    def gradient(gamma):
        outputs = torch.zeros(FOLDS, 6, len(rows), requires_grad=True)
        loss = Loss(sample, np.full(len(sample.values), -2.0), Objective(gamma=gamma))
        loss.training(outputs, rows, np.ones(len(rows), np.float32)).backward()
        return outputs.grad[:, -1].numpy()

    unlabelled = np.isnan(sample.target("mob6")[rows])
    assert not gradient(0)[:, unlabelled].any()
    assert (gradient(0.1)[:, unlabelled] > 0).all()
    own_fold = sample.folds[rows] == np.arange(FOLDS)[:, None]
    assert not gradient(0)[own_fold].any() and gradient(0)[~own_fold & ~unlabelled].all()


def test_folds_keep_a_person_together_and_share_out_rare_defaults():
    people = np.arange(400) // 2
    labels = np.zeros((400, 6), np.float32)
    labels[np.arange(8) * 50, -1] = 1
    folds = assign_folds(people, labels)
    assert (folds[::2] == folds[1::2]).all()
    assert np.bincount(folds[labels[:, -1] == 1]).tolist() == [2] * FOLDS


def test_logistic_and_its_held_out_margins_match_real_refits():
    random = np.random.default_rng(0)
    columns = random.normal(size=(120, 8)).astype(np.float32)
    labels = (random.random(120) < 1 / (1 + np.exp(-columns[:, 0]))).astype(np.float32)
    model = Logistic(columns, labels, np.zeros(120, np.float32), np.zeros(8))
    for _ in range(8):
        model.step(np.ones(8))
    reference = LogisticRegression(fit_intercept=False, tol=1e-8)
    assert model.weights == pytest.approx(reference.fit(columns, labels).coef_[0], abs=1e-3)
    for row in range(5):
        reference.fit(np.delete(columns, row, axis=0), np.delete(labels, row))
        assert model.held_out_margins()[row] == pytest.approx(reference.decision_function(columns[[row]])[0], abs=0.03)


def test_metrics_match_the_libraries_and_a_bootstrap():
    random = np.random.default_rng(0)
    labels = (random.random(600) < 0.3).astype(float)
    scores = np.round(labels + random.normal(size=600), 1)
    estimate = stats.auc_estimate(labels, scores)
    assert estimate.value == pytest.approx(roc_auc_score(labels, scores)) == stats.auc(labels, scores)
    assert stats.ks(labels, scores) == pytest.approx(ks_2samp(scores[labels == 1], scores[labels == 0]).statistic)
    resampled = [stats.auc(labels[rows], scores[rows]) for rows in random.integers(600, size=(400, 600))]
    assert estimate.high - estimate.value == pytest.approx(1.96 * np.std(resampled), rel=0.15)
    assert stats.auc_estimate(labels, scores, less=scores) == (0, 0, 0)
