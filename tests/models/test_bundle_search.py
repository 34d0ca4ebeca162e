import re

import numpy as np
import polars as pl

from lendstream.config.features import Ratio, Velocity
from lendstream.features.search import search_features
from lendstream.history.labels import credit_labels
from lendstream.models.training import merged, train_bundle, with_searched
from lendstream.times import HOUR_MS
from tests.models.credit.loans import START_MS, applicants, config_of, lend


def test_merging_keeps_a_definition_once_and_never_reuses_a_name():
    day, week, month = (Velocity(aggregate="count", window=window) for window in ("1d", "7d", "30d"))
    found = {"a": week, "b": day, "share": Ratio(ratio=("b", "a"))}
    assert merged({"a": month, "mine": day}, found) == {
        "a": month,
        "mine": day,
        "a_2": week,
        "share": Ratio(ratio=("mine", "a_2")),
    }


def lend_to_gamblers(folder, people, bets):
    owners = np.repeat(np.arange(len(people)), np.random.default_rng(0).poisson(bets))
    activity = pl.DataFrame({"owner": owners}).select(
        event_id=pl.format("c{}", pl.int_range(pl.len())),
        applicant_id=pl.format("u{}", "owner"),
        time=START_MS + (pl.col("owner") - 5) * HOUR_MS,
        action=pl.lit("bet"),
    )
    return lend(folder, people, ["noise"], activity=activity)


def test_training_with_search_finds_and_uses_a_planted_feature(tmp_path):
    people = applicants(1200, policy="poor")
    history = lend_to_gamblers(tmp_path / "history", people, np.where(people["period"] > 0, 3, 1))
    bundle = train_bundle(history, config_of(), tmp_path / "bundle", search=True)
    assert bundle.features and {item.name for item in bundle.credit.inputs} & set(bundle.features)
    assert bundle.summary["credit"]["auc"] > 0.7
    report = (bundle.path / "report.html").read_text()
    searched, tested = (
        int(re.search(pattern, report)[1])
        for pattern in (r"on (\d+) labelled applications", r'>mob6</td><td class="right">(\d+)<')
    )
    assert searched + tested == credit_labels(history, config_of().labels).table["mob6"].count()


def test_the_search_cannot_find_what_shows_only_in_the_test_loans(tmp_path):
    people = applicants(1200, policy="poor")
    bets = np.where((people["period"] > 0).to_numpy() & (np.arange(1200) >= 920), 9, 0)
    history = lend_to_gamblers(tmp_path, people, bets)
    assert search_features(history, config_of(), evaluations=32).features
    assert not with_searched({}, history, config_of(), seed=0).features
