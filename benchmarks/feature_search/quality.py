"""The default set with what the search adds, against that set alone and an exhaustive grid.

Each fold hides its loans' outcomes from the search. One untuned XGBoost model is then fitted on the other folds, with
the applications' own fields plus each feature set, and scored on the hidden loans.
"""

import argparse
import itertools
from dataclasses import dataclass, fields
from pathlib import Path

import numpy as np
import polars as pl
from sklearn.metrics import roc_auc_score
from sklearn.model_selection import RepeatedStratifiedKFold
from xgboost import XGBClassifier

from lendstream.config import Config
from lendstream.config.features import Velocity
from lendstream.features.defaults import default_features
from lendstream.features.search import search_features
from lendstream.features.search.cross_validation import feature_matrix
from lendstream.features.search.loan_split import split_loans
from lendstream.features.survey import survey_topic
from lendstream.history.reader import History

CONFIG = Config()


@dataclass(frozen=True)
class WithHiddenOutcomes(History):
    hidden: pl.Series | None = None

    def scan(self, topic, fields=None):
        events = super().scan(topic, fields)
        return events.filter(~pl.col("application_id").is_in(self.hidden.implode())) if topic == "outcomes" else events


def hiding(history, application_ids):
    parts = {field.name: getattr(history, field.name) for field in fields(History) if field.init}
    return WithHiddenOutcomes(**parts, hidden=application_ids)


def grid(history, aggregates=("sum", "mean", "min", "max", "std")):
    """Every window, numeric field and aggregate, for all events and for each common category."""
    survey = survey_topic(history, "activity", CONFIG.credit.excludes)
    numbers = [profile.name for profile in survey.fields if profile.numeric]
    filters = [{}]
    for profile in survey.fields:
        if not profile.numeric and profile.distinct > 1 and (profile.distinct <= 8 or profile.name == "action"):
            filters += [{profile.name: value} for value, _ in profile.categories[:8]]
    slots = [{"aggregate": "count"}, *({"aggregate": name, "field": field} for name in aggregates for field in numbers)]
    windows = [window for window in survey.windows if window in ("7d", "30d", "90d", "180d", "365d", "730d")]
    return {
        f"f{number}": Velocity.model_validate(slot | {"where": where, "window": window})
        for number, (slot, where, window) in enumerate(itertools.product(slots, filters, windows))
    }


def hidden_auc(inputs, bad, known, hidden):
    model = XGBClassifier(
        n_estimators=200, max_depth=3, learning_rate=0.05, subsample=0.8, colsample_bytree=0.8, max_bin=64, n_jobs=1
    )
    return roc_auc_score(bad[hidden], model.fit(inputs[known], bad[known]).predict_proba(inputs[hidden])[:, 1])


def measure(folder, repeats, rewards):
    history = History.open(folder)
    loans = split_loans(history, CONFIG.labels, 0).loans
    own = loans.fields(CONFIG.credit.excludes)
    sets = {
        "fields alone": {},
        "default set": default_features(history),
        "grid": grid(history),
    }
    matrices = {name: feature_matrix(history, features, loans) for name, features in sets.items()}
    results = {name: [] for name in [*sets, *rewards]}
    folds = RepeatedStratifiedKFold(n_splits=3, n_repeats=repeats, random_state=7).split(own, loans.bad)
    for known, hidden in folds:
        given = hiding(history, loans.applications["application_id"][hidden])
        for reward in rewards:
            found = search_features(given, CONFIG, reward=reward).config.features or sets["default set"]
            matrices[reward] = feature_matrix(history, found, loans)
        for name, columns in matrices.items():
            results[name].append((columns.shape[1], hidden_auc(np.hstack([own, columns]), loans.bad, known, hidden)))
    print(f"{folder.name}: {len(loans):,} loans, {loans.bad.sum():,} bad, {3 * repeats} folds")
    print(f"{'':<20}{'features':>9}{'AUC':>8}")
    for name, rows in results.items():
        print("{:<20}{:9.0f}{:8.4f}".format(name, *np.mean(rows, axis=0)))
    aucs = {name: np.array([auc for _, auc in rows]) for name, rows in results.items()}
    for reward, rival in itertools.product(rewards, ["default set", "grid"]):
        gaps = aucs[reward] - aucs[rival]
        print(f"{reward} less {rival}: {gaps.mean():+.4f} (folds {gaps.min():+.4f} to {gaps.max():+.4f})", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("histories", type=Path, nargs="+")
    parser.add_argument("--repeats", type=int, default=1, help="of the three folds")
    parser.add_argument("--rewards", nargs="+", default=["gain", "iv"])
    options = parser.parse_args()
    for folder in options.histories:
        measure(folder, options.repeats, options.rewards)


if __name__ == "__main__":
    main()
