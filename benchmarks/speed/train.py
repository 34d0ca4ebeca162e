"""What training and a credit score cost, beside XGBoost on the same rows."""

import resource
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import cyclopts
import numpy as np
import polars as pl
import xgboost

from benchmarks.credit.public import write_loans
from benchmarks.speed.features import simulated_history
from lendstream.features.offline.feature_table import feature_table
from lendstream.history.columns import attributes_among
from lendstream.history.labels import standing_applications
from lendstream.history.reader import History
from lendstream.models.bundle import Bundle

SCORED = 1000


def loan_table(work, applications, fields):
    """Applications with no activity: numbers with gaps and a few categories, under a noisy scorecard."""
    folder = work / f"loans-{applications}-{fields}"
    if not folder.exists():
        random = np.random.default_rng(0)
        numbers = random.standard_normal((fields, applications), np.float32)
        risk = numbers[:8].sum(axis=0) / 3 + 0.4 * numbers[0] * numbers[1] - 2.5
        columns = [
            pl.Series(f"field_{index}", np.where(random.random(applications) < 0.1, np.nan, column), nan_to_null=True)
            if index % 5 != 4
            else pl.Series(f"field_{index}", (2 * column).astype(int)).cast(pl.String)
            for index, column in enumerate(numbers)
        ]
        table = {
            "time": 1_500_000_000_000 + 60_000 * np.arange(applications),
            "attributes": pl.DataFrame(columns).to_struct(),
            "approved": risk + random.normal(size=applications) < -2.5,
            "draws": random.random(applications) < 0.7,
            "defaults": random.logistic(size=applications) < risk,
        }
        write_loans(pl.DataFrame(table), folder)
    return folder


def train(history, out):
    """The command as a user runs it, imports included."""
    started = time.perf_counter()
    subprocess.run(
        [sys.executable, "-m", "lendstream", "train", history, "--out", out], check=True, capture_output=True
    )
    seconds, peak_gb = time.perf_counter() - started, resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss / 1e6
    started = time.perf_counter()
    bundle = Bundle.load(out)
    summary = bundle.summary["credit"]
    print(f"Trained on {summary['applications']:,} applications in {seconds:.1f} s, with a peak of {peak_gb:.2f} GB.")
    print(
        f"Test AUC {summary['auc']}, XGBoost {summary['xgboost_auc']}. Loaded in {time.perf_counter() - started:.2f} s."
    )
    assert summary["auc"] > 0.6
    return bundle


def median_us(score, size):
    costs, results = [], []
    for start in range(0, SCORED, size):
        started = time.perf_counter()
        results.extend(score(slice(start, start + size)))
        costs.append((time.perf_counter() - started) * 1e6 / size)
    return statistics.median(costs), results


def measure_scores(history, bundle):
    applications = standing_applications(history).tail(SCORED).collect()
    names = {f"{kind}:{name}": name for kind, name in attributes_among(applications.columns)}
    fields = applications.select(list(names)).rename(names).to_dicts()
    features = feature_table(history, bundle.features, applications=applications).to_dicts()
    # The peer gets its numbers ready made. SHAP values are its way to give reasons.
    values = np.random.default_rng(0).standard_normal((5 * SCORED, len(bundle.credit.inputs)), np.float32)
    peer = xgboost.train({"max_depth": 4, "nthread": 1}, xgboost.DMatrix(values, values[:, 0] * values[:, 1]), 200)
    expected = bundle.credit.score(fields, features)
    print(f"{f'us each, {values.shape[1]} inputs':<40}{'with reasons':>14}{'XGBoost':>10}{'with SHAP':>11}")
    for size in (1, 10, 100):
        cost, results = median_us(lambda rows: bundle.credit.score(fields[rows], features[rows]), size)
        assert results == expected
        plain, _ = median_us(lambda rows: peer.inplace_predict(values[rows]), size)
        shap, _ = median_us(
            lambda rows: peer.predict(xgboost.DMatrix(values[rows], nthread=1), pred_contribs=True), size
        )
        print(f"{f'in batches of {size}':<40}{cost:14.0f}{plain:10.0f}{shap:11.0f}")


def main(*, applicants: int = 100_000, fields: int | None = None, work: Path | None = None) -> None:
    """`fields` gives a table of loans with so many, and no activity. `work` keeps the history between runs."""
    with tempfile.TemporaryDirectory() as scratch:
        work = work or Path(scratch)
        folder = loan_table(work, applicants, fields) if fields else simulated_history(work, applicants)
        measure_scores(History.open(folder), train(folder, Path(scratch, "bundle")))


if __name__ == "__main__":
    cyclopts.run(main)
