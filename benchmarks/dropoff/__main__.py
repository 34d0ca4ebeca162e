"""Test AUC and calibration of the drop-off model and its baselines, over steps 1 to 30 pooled."""

import argparse
import os
import tempfile
from pathlib import Path

import numpy as np
import polars as pl
import torch

from benchmarks.dropoff import baselines, logs
from benchmarks.dropoff.served import served_scores, trained_scorer
from lendstream.models.dropoff.accuracy_report import auc, calibration_error

OURS = "Lendstream"
_RESAMPLES = 100


def contenders(training, test):
    return {
        OURS: lambda seed: served_scores(trained_scorer(training, seed), test.steps),
        "XGBoost on prefix counts": lambda seed: baselines.boosted_counts(training.steps, test.steps, seed),
        "1-D CNN": lambda seed: baselines.cnn(training.steps, test.steps, seed),
        "The post's GRU": lambda seed: baselines.posts_gru(training.steps, test.steps, seed),
    }


def lead_margin(ours, theirs):
    """Half the 95% interval of our lead in AUC for the first seed, over test journeys drawn with replacement."""
    random, journeys = np.random.default_rng(0), ours["journey"].rle_id().to_numpy()
    leads = []
    for _ in range(_RESAMPLES):
        draws = np.bincount(random.integers(journeys[-1] + 1, size=journeys[-1] + 1), minlength=journeys[-1] + 1)
        rows = np.repeat(np.arange(len(journeys)), draws[journeys])
        leads.append(auc(ours[rows]) - auc(theirs[rows]))
    return 1.96 * np.std(leads)


def compare(name, training, test, seeds):
    print(f"\n{name}: {len(training.journeys):,} training and {len(test.journeys):,} test journeys")
    print(f"{'':<26}{'AUC':>7}{'seeds':>17}{'our lead':>18}{'calibration error':>19}")
    runs = {}
    for model, score in contenders(training, test).items():
        runs[model] = [test.steps.with_columns(p_dropoff=pl.Series(score(seed))) for seed in range(seeds)]
        aucs, error = list(map(auc, runs[model])), np.mean(list(map(calibration_error, runs[model])))
        lead = np.mean(list(map(auc, runs[OURS]))) - np.mean(aucs)
        margin = "" if model == OURS else f"{lead:+.4f} ±{lead_margin(runs[OURS][0], runs[model][0]):.4f}"
        print(f"{model:<26}{np.mean(aucs):7.4f}{min(aucs):10.4f}-{max(aucs):.4f}{margin:>18}{error:19.3f}", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, default=os.environ.get("LENDSTREAM_DATA"), help="the public data sets")
    parser.add_argument("--logs", nargs="+", choices=logs.SPLITS, default=list(logs.SPLITS))
    parser.add_argument("--seeds", type=int, default=3)
    options = parser.parse_args()
    if options.data is None:
        parser.error("name the folder of public data sets with --data or LENDSTREAM_DATA")
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as scratch:
        for name in options.logs:
            compare(name, *logs.load(name, options.data, Path(scratch)), options.seeds)


if __name__ == "__main__":
    main()
