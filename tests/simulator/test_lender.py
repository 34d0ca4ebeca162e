import numpy as np
import polars as pl
import pytest

from lendstream.cli import main
from lendstream.config import Config, load_config
from lendstream.config.credit import is_protected
from lendstream.errors import UserError
from lendstream.features.offline.feature_table import feature_table
from lendstream.history.journeys import journey_steps
from lendstream.history.labels import TARGETS, credit_labels
from lendstream.history.reader import History
from lendstream.simulator import lender
from lendstream.simulator.lender import DEFAULT_END_MS, simulate, sorted_tables
from lendstream.simulator.lender.form import NUDGE_PUTS_OFF, NUDGE_WINS_BACK
from lendstream.simulator.lender.truth import read_truth, truth_folder
from lendstream.times import DAY_MS, HOUR_MS, MINUTE_MS, now_ms

APPLICANTS = 6000
INPUTS = "activity", "applications", "outcomes", "applicants"


@pytest.fixture(scope="module")
def simulated(tmp_path_factory):
    path = tmp_path_factory.mktemp("lender") / "history"
    simulate(APPLICANTS, 11, path)
    return History.open(path)


@pytest.fixture(scope="module")
def truth(simulated):
    return read_truth(simulated.path)


@pytest.fixture(scope="module")
def journeys(simulated):
    time = pl.col("time")
    return (
        journey_steps(simulated, Config().labels)
        .group_by("application_id")
        .agg(
            pl.col("dropped").first(),
            actions=pl.len(),
            hours=(time.max() - time.min()) / HOUR_MS,
            minutes_to_30=(time.filter(pl.col("step") == 30).first() - time.min()) / MINUTE_MS,
            early_doubts=(pl.col("action").is_in(["view_rates", "view_faq"]) & (pl.col("step") <= 30)).sum(),
        )
        .drop_nulls("dropped")
        .collect()
    )


def contents(folder):
    return {path.name: path.read_bytes() for part in (folder, truth_folder(folder)) for path in part.iterdir()}


def test_every_event_is_valid_and_in_time_order(simulated):
    files = [pl.read_parquet(simulated.path / f"{topic}.parquet") for topic in INPUTS]
    assert simulated.notes == []
    assert all(file["time"].is_sorted() for file in files)
    assert all(file["time"].dt.epoch("ms").max() < simulated.complete_until_ms == DEFAULT_END_MS for file in files)
    ids = pl.concat(file["event_id"] for file in files)
    assert ids.is_unique().all()
    assert len(ids) / APPLICANTS == pytest.approx(100, abs=5)
    assert len(files[1]) / len(ids) == pytest.approx(0.01, abs=0.001)
    assert 260 <= files[0]["action"].n_unique() <= 280


def test_applications_have_32_fields_with_categories_gaps_and_repeat_applicants(simulated):
    fields = simulated.attributes("applications")
    applications = simulated.scan("applications").collect()
    assert len(fields) == 32
    assert set().union(*fields.values()) == {"number", "text", "flag"}
    assert {name for name in fields if is_protected(name)} == {"age", "gender", "marital_status"}
    assert 0.03 < applications["number:bureau_score"].is_null().mean() < 0.15
    assert 0.05 < 1 - applications["applicant_id"].n_unique() / len(applications) < 0.15


def test_journeys_have_the_published_lengths(journeys):
    submitters, leavers = journeys.filter(~pl.col("dropped")), journeys.filter("dropped")
    assert journeys["dropped"].mean() == pytest.approx(0.14, abs=0.02)
    assert submitters["actions"].median() == pytest.approx(124, abs=4)
    assert leavers["actions"].median() == pytest.approx(44, abs=5)
    assert submitters["hours"].median() == pytest.approx(22, abs=4)
    assert leavers["hours"].median() == pytest.approx(2.5, abs=1)
    assert (journeys["minutes_to_30"] <= 20).mean() == pytest.approx(0.8, abs=0.05)


def test_early_actions_foretell_leaving_only_in_part(journeys):
    doubtful = pl.col("early_doubts") > 0
    assert 1.5 * journeys.filter(~doubtful)["dropped"].mean() < journeys.filter(doubtful)["dropped"].mean() < 0.5


def test_a_nudge_has_the_stated_effect(truth):
    rates = dict(truth.journeys.group_by("completes").agg(pl.col("completes_if_nudged").mean()).rows())
    assert rates[False] == pytest.approx(NUDGE_WINS_BACK, abs=0.05)
    assert rates[True] == pytest.approx(1 - NUDGE_PUTS_OFF, abs=0.005)


@pytest.mark.parametrize("target", TARGETS)
def test_labels_agree_with_the_truth_and_its_probabilities_are_true(simulated, truth, target):
    labels = credit_labels(simulated, Config().labels).table
    both = labels.join(truth.applications, on="application_id", suffix="_true")
    known = both.drop_nulls(target)
    assert len(both) == len(labels) == len(truth.applications)
    assert len(known) > 1500
    assert (known[target] == known[f"{target}_true"]).all()
    for half in both.group_by(pl.col(f"p_{target}") > pl.col(f"p_{target}").median()):
        chances, happened = half[1][f"p_{target}"], half[1][f"{target}_true"]
        assert abs(happened.sum() - chances.sum()) < 3.5 * np.sqrt((chances * (1 - chances)).sum())


def test_observed_loans_are_a_biased_sample(truth):
    applications, approved, draws = truth.applications, pl.col("credit"), pl.col("draw_90")
    rejects, loans, silent = (applications.filter(who) for who in (~approved, approved & draws, approved & ~draws))
    assert silent["mob6"].mean() < loans["mob6"].mean() < rejects["mob6"].mean() / 1.5
    assert len(silent) > len(loans) / 4


def test_the_drivers_of_default_are_features_of_the_history(simulated, truth):
    drivers = load_config(truth_folder(simulated.path) / "drivers.toml").features
    both = feature_table(simulated, drivers).join(truth.applications, on="application_id", suffix="_true")
    assert len(drivers) == 4
    for name in drivers:
        np.testing.assert_allclose(both[name], both[f"{name}_true"], atol=1e-6)
    troubled = pl.col("failed_payments_30d") > 0
    assert both.filter(troubled)["mob6"].mean() > 2 * both.filter(~troubled)["mob6"].mean()


@pytest.mark.parametrize("identifier", ["device_id", "phone", "bank_account"])
def test_rings_share_identifiers_and_so_do_some_honest_people(simulated, truth, identifier):
    column = f"text:{identifier}"
    applications = simulated.scan("applications").collect().join(truth.applications, on="application_id")
    applications = applications.drop_nulls(column).with_columns(
        shared=pl.col("applicant_id").n_unique().over(column) > 1
    )
    rings, honest = applications.drop_nulls("ring"), applications.filter(pl.col("ring").is_null())
    assert rings["shared"].mean() > 0.2 > honest["shared"].mean() > 0
    assert rings["mob6"].mean() > 0.6


def test_the_policy_changes_midway_unless_the_stream_is_steady(truth, tmp_path):
    def fall_in_approvals(applications):
        later = pl.col("time") >= DEFAULT_END_MS - 365 * DAY_MS
        return applications.filter(~later)["p_credit"].mean() - applications.filter(later)["p_credit"].mean()

    simulate(3000, 11, tmp_path / "steady", steady=True)
    steady = read_truth(tmp_path / "steady")
    assert truth.policy_change_ms == DEFAULT_END_MS - 365 * DAY_MS
    assert fall_in_approvals(truth.applications) > 0.1
    assert steady.policy_change_ms is None
    assert abs(fall_in_approvals(steady.applications)) < 0.04


def test_a_seed_gives_the_same_bytes_from_the_command_and_from_python(tmp_path):
    simulate(300, 5, tmp_path / "python")
    simulate(300, 6, tmp_path / "other")
    main(["simulate", "--applicants", "300", "--seed", "5", "--out", str(tmp_path / "command")])
    assert contents(tmp_path / "python") == contents(tmp_path / "command") != contents(tmp_path / "other")
    assert History.open(tmp_path / "python", tmp_path / "other").notes == []


def test_merging_many_chunks_loses_and_reorders_nothing(tmp_path, monkeypatch):
    monkeypatch.setattr(lender, "_CHUNK", 100)
    simulate(301, 1, tmp_path / "whole[1]")
    monkeypatch.setattr(sorted_tables, "_ROWS_SORTED_AT_ONCE", 3000)
    simulate(301, 1, tmp_path / "spans")
    whole, spans = (pl.read_parquet(tmp_path / name / "activity.parquet", glob=False) for name in ("whole[1]", "spans"))
    assert whole.equals(spans)
    assert whole["applicant_id"].n_unique() == 301


@pytest.mark.parametrize("seed", range(6))
def test_one_applicant_on_one_day_is_a_history(tmp_path, seed):
    simulate(1, seed, tmp_path / "tiny", days=1, end_ms=1000 * DAY_MS + 5)
    history = History.open(tmp_path / "tiny")
    assert history.notes == []
    assert history.scan("activity").collect()["applicant_id"].n_unique() == 1


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"applicants": 0}, "--applicants"),
        ({"applicants": 10**9}, "--applicants"),
        ({"seed": -1}, "--seed"),
        ({"days": 0}, "--days"),
        ({"end_ms": now_ms() + DAY_MS}, "--end"),
    ],
)
def test_bad_arguments_are_refused(tmp_path, arguments, message):
    with pytest.raises(UserError, match=message):
        simulate(**{"applicants": 10, "seed": 0, "out": tmp_path / "history", **arguments})
    assert list(tmp_path.iterdir()) == []


def test_nothing_is_replaced_unasked_and_a_newer_truth_is_refused(tmp_path):
    out = tmp_path / "history"
    simulate(20, 1, out)
    first = contents(out)
    with pytest.raises(UserError, match="--overwrite"):
        simulate(20, 2, out)
    assert contents(out) == first
    simulate(20, 2, out, overwrite=True)
    assert read_truth(out).applications["applicant_id"].str.starts_with("u2-").all()
    (truth_folder(out) / "truth.toml").write_text("format = 2")
    with pytest.raises(UserError, match="Upgrade"):
        read_truth(out)
