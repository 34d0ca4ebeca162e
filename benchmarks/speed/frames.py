"""Rows a second that `Bundle.score` gives on one core, beside XGBoost's own predictor.

Run it with POLARS_MAX_THREADS=1. The history's training table is repeated up to `--rows`. The XGBoost model has 200
trees of depth 4 over all numeric inputs, and is timed alone and as a bundle. Each figure is the best of three runs.
"""

import argparse
import time
from pathlib import Path

import polars as pl
from xgboost import XGBClassifier

import lendstream as ls


def rate(work, rows):
    seconds = []
    for _ in range(3):
        started = time.perf_counter()
        work(rows)
        seconds.append(time.perf_counter() - started)
    return len(rows) / min(seconds)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("history", type=Path)
    parser.add_argument("bundles", type=Path, nargs="+", help="trained on that history, with the default features")
    parser.add_argument("--rows", type=int, default=100_000)
    options = parser.parse_args()
    table = ls.training_table(options.history)
    frame = table.sample(options.rows, with_replacement=True, seed=0)
    bundles = [ls.Bundle.load(path) for path in options.bundles]
    known = [*bundles[0].reference.fields, *bundles[0].reference.features]
    columns, loans = [name for name in known if table[name].dtype.is_numeric()], table.drop_nulls("mob6")
    model = XGBClassifier(n_estimators=200, max_depth=4, n_jobs=1).fit(loans.select(columns), loans["mob6"])
    matrix = frame.select(columns).cast(pl.Float32).to_numpy(order="c")
    print(f"XGBoost's predict_proba, {len(columns)} inputs: {rate(model.predict_proba, matrix):,.0f} rows/s")
    for bundle in [ls.import_model(model, options.history), *bundles]:
        encoded = {item.column: table[item.name] for item in bundle.credit.inputs}
        values = bundle.credit.encoder.values_of_table(pl.DataFrame(encoded))
        with_reasons = rate(lambda rows, bundle=bundle: bundle.score(rows, reasons=True), frame.head(20_000))
        print(
            f"{bundle.credit.name}, {len(bundle.credit.inputs)} inputs: {rate(bundle.score, frame):,.0f} rows/s; "
            f"{with_reasons:,.0f} with reasons; the model alone {rate(bundle.credit.log_odds, values):,.0f}"
        )


if __name__ == "__main__":
    main()
