import re

import numpy as np
import polars as pl

from lendstream.config.features import Velocity
from lendstream.history.labels import credit_labels
from lendstream.models.training import search_before_test, train_bundle
from lendstream.times import HOUR_MS, to_datetime
from tests.models.credit.loans import START_MS, applicants, config_of, lend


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
    assert not search_before_test(history, config_of(), evaluations=32).features


def test_a_feature_is_never_tested_on_loans_that_its_search_saw(tmp_path):
    people = applicants(1200, policy="poor")
    history = lend_to_gamblers(tmp_path / "history", people, np.where(people["period"] > 0, 3, 1))
    bets = Velocity(aggregate="count", window="1d", searched_until=to_datetime(history.complete_until_ms))
    bundle = train_bundle(history, config_of({"bets": bets}), tmp_path / "bundle")
    assert "bets" in {item.name for item in bundle.credit.inputs}
    assert bundle.summary["credit"]["auc"] < 0.6
    assert "the search saw" in (bundle.path / "report.html").read_text()
