"""How well the return model tells who will not come back, on the journeys of bpic2012 that fall silent for 30 minutes.

The rival is XGBoost on the count of every action so far, which a worker does not keep past a journey's 30th step.
"""

import argparse
import os
import tempfile
from pathlib import Path

import numpy as np
import polars as pl
import xgboost

from benchmarks.dropoff import logs
from benchmarks.dropoff.served import served_scores
from lendstream._util.terminal import text_table
from lendstream.config import Config
from lendstream.models.dropoff.dropoff_scorer import DropoffScorer
from lendstream.models.dropoff.dropoff_training import train_on
from lendstream.models.dropoff.return_model import PAUSE_MS, ReturnModel
from lendstream.models.dropoff.return_training import as_silences, silences_in
from lendstream.stats import auc

_NO_SCORES = pl.DataFrame(schema={"journey": pl.UInt32, "step": pl.Int64, "p_dropoff": pl.Float64})


def ours(training, test):
    with tempfile.TemporaryDirectory() as folder:
        train_on(training, Config(), Path(folder), 0)
        scorer, model = DropoffScorer.load(Path(folder)), ReturnModel.load(Path(folder))
    scores = test.steps.select("journey", "step", p_dropoff=served_scores(scorer, test.steps))
    return np.array(model.score(as_silences(silences_in(test.actions, scores, [PAUSE_MS]))))


def boosted_counts(training, test):
    names = training.actions["action"].unique().sort()

    def inputs(examples):
        is_each = {name: (pl.col("action") == name).cast(pl.Int32) for name in names}
        counts = examples.actions.select(
            *(flag.alias(f"is {name}") for name, flag in is_each.items()),
            *(flag.cum_sum().over("journey").alias(f"count {name}") for name, flag in is_each.items()),
        ).filter(examples.actions["silent_ms"] > PAUSE_MS)
        silences = silences_in(examples.actions, _NO_SCORES, [PAUSE_MS])
        return np.hstack([counts, silences.select("step", "pauses", "visit_steps", "elapsed_ms")]), silences

    rows, silences = inputs(training)
    labels, checked = silences["gone"].to_numpy(), silences["journey"].to_numpy() % 6 == 0
    model = xgboost.XGBClassifier(
        n_estimators=1000, early_stopping_rounds=30, max_depth=5, learning_rate=0.05, n_jobs=1
    )
    model.fit(rows[~checked], labels[~checked], eval_set=[(rows[checked], labels[checked])], verbose=False)
    return model.predict_proba(inputs(test)[0])[:, 1]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, default=os.environ.get("LENDSTREAM_DATA"), help="the public data sets")
    with tempfile.TemporaryDirectory() as scratch:
        training, test = logs.load("bpic2012", parser.parse_args().data, Path(scratch))
    silences = silences_in(test.actions, _NO_SCORES, [PAUSE_MS])
    threshold, rows = Config().policy.rules["stalled"].fires_from, []
    risks = {"Everyone who falls silent": np.ones(len(silences))}
    risks |= {"Lendstream": ours(training, test), "XGBoost on counts": boosted_counts(training, test)}
    for name, risk in risks.items():
        contacted = test.journeys.join(silences.filter(risk >= threshold), on="journey", how="semi")["dropped"]
        shares = contacted.mean() or 0, contacted.sum() / test.journeys["dropped"].sum()
        area = auc(silences["gone"].to_numpy(), risk)
        rows.append([name, f"{area:.3f}", f"{len(contacted):,}", *(f"{share:.0%}" for share in shares)])
    title = (
        f"{len(test.journeys):,} test journeys, {test.journeys['dropped'].mean():.0%} left; "
        f"{len(silences):,} silences, {silences['gone'].mean():.0%} final"
    )
    print(text_table(title, ("model", "AUC", "contacted", "precision", "leavers reached"), rows))


if __name__ == "__main__":
    main()
