import numpy as np
import polars as pl

from lendstream.config.features import Ratio, Velocity
from lendstream.models.searched import merged
from lendstream.models.training import train_bundle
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


def test_training_with_search_finds_and_uses_a_planted_feature(tmp_path):
    people, random = applicants(1200, policy="poor"), np.random.default_rng(0)
    owners = np.repeat(np.arange(len(people)), random.poisson(np.where(people["period"] > 0, 3, 1)))
    activity = pl.DataFrame({"owner": owners}).select(
        event_id=pl.format("c{}", pl.int_range(pl.len())),
        applicant_id=pl.format("u{}", "owner"),
        time=START_MS + (pl.col("owner") - 5) * HOUR_MS,
        action=pl.lit("bet"),
    )
    history = lend(tmp_path / "history", people, ["noise"], activity=activity)
    bundle = train_bundle(history, config_of(), tmp_path / "bundle", search=True)
    assert bundle.features and {item.name for item in bundle.credit.inputs} & set(bundle.features)
    assert bundle.summary["credit"]["auc"] > 0.7
    assert "Feature search" in (bundle.path / "report.html").read_text()
