from random import Random
from threading import Event

import numpy as np
import pytest
from scipy.special import expit

from lendstream.cli import main
from lendstream.config import Config, load_config
from lendstream.config.features import Ratio, velocities
from lendstream.errors import UserError
from lendstream.features.defaults import default_features
from lendstream.features.search import search_features
from lendstream.features.search.agent import Agent
from lendstream.features.search.config_file import config_text, named_features
from lendstream.features.search.cross_validation import feature_matrix, held_out_risks
from lendstream.features.search.evaluator import Evaluator
from lendstream.features.search.information import Binning
from lendstream.features.search.loan_split import Loans, split_loans
from lendstream.features.search.rewards import gain_reward, information_reward
from lendstream.features.search.screening import screen, survey_sources
from lendstream.features.search.search_run import BATCH, unit_ranks
from lendstream.features.search.space import Candidate, Move, Part, Source, SourceOptions, Space
from lendstream.history.labels import standing_applications
from lendstream.times import DAY_MS, describe_seconds, to_ms
from tests.features.bank import bank_history
from tests.features.cases import START_MS, as_history, parse

CONFIG = Config()


@pytest.fixture(scope="module")
def bank(tmp_path_factory):
    return bank_history(tmp_path_factory.mktemp("bank"))


def test_the_command_finds_the_driver_and_writes_a_config_and_a_report(bank, tmp_path):
    (tmp_path / "in.toml").write_text(
        '[credit]\nexclude = ["shop"]\n[policy]\nquiet_hours = [22:00:00, "07:00"]\ntime_zone = "Europe/Prague"\n'
        'rules.slow = { trigger = "stalled", silence = "90m" }\n'
    )
    out = tmp_path / "found.toml"
    main(f"search {bank.path} --top 5 --evaluations 400 --config {tmp_path}/in.toml --out {out}".split())
    config, loans = load_config(out), split_loans(bank, CONFIG.labels, 0).loans
    defaults = default_features(bank, config.credit.excludes)
    found = {name: each for name, each in config.features.items() if name not in defaults}
    assert config.features == defaults | found
    assert 0 < len(found) <= 5
    assert {to_ms(each.searched_until) for each in found.values()} == {loans.applications["time"][374] + 1}
    assert config.credit.exclude == ["shop"]
    assert config.policy == load_config(tmp_path / "in.toml").policy
    assert {"shop", "gender"}.isdisjoint(name for each in velocities(config.features).values() for name in each.fields)
    assert "collection" not in out.read_text()

    driver = parse({"f": {"aggregate": "sum", "field": "amount", "where": {"action": "cash\nout"}, "window": "30d"}})
    columns = feature_matrix(bank, driver | config.features, loans, [*driver, *found, *defaults])
    ranks = np.array([unit_ranks(column) for column in columns.T])
    assert abs(ranks[1:] @ ranks[0]).max() > 0.9
    ranks = ranks[: 1 + len(found)]
    assert abs(np.triu(ranks[1:] @ ranks[1:].T, 1)).max() < 0.95
    report = out.with_suffix(".html").read_text()
    assert all(words in report for words in ["Learning curves", "Default rate by bin", "95% interval", *found])


def test_shuffled_labels_give_nothing(tmp_path):
    found = search_features(bank_history(tmp_path / "bank", shuffled=True), CONFIG, evaluations=400)
    assert found.features == {}
    assert "found nothing" in found.notes[-1]
    found.save(tmp_path / "found.toml")
    assert load_config(tmp_path / "found.toml").features is None


def test_a_search_that_finds_nothing_keeps_the_configs_features(bank, tmp_path):
    features = parse({"mine": {"aggregate": "count", "where": {"amount": {"above": 9}}, "window": "1d"}})
    config = Config(features=features, credit={"exclude_clickstream": True})
    search_features(bank, config, evaluations=64).save(tmp_path / "found.toml")
    assert load_config(tmp_path / "found.toml") == config


def test_naming_keeps_a_definition_once_and_never_reuses_a_name():
    day, week = (Part(Source("activity", "applicant_id"), (), None, "count", window) for window in ("1d", "7d"))
    present = {"mine": day.definition(), "activity_count_7d": day._replace(window="30d").definition()}
    features, _ = named_features([Candidate(day, Move("window", "7d"))], present)
    assert features == present | {
        "activity_count_7d_2": week.definition(),
        "mine_over_activity_count_7d_2": Ratio(ratio=("mine", "activity_count_7d_2")),
    }


def test_the_gain_reward_pays_only_for_what_the_model_lacks():
    chance = np.random.default_rng(0)
    known, lacking = chance.normal(size=(2, 5000))
    bad = chance.random(5000) < expit(2 * known + lacking / 2 - 2)
    by_gain, by_iv = gain_reward(bad, held_out_risks(known[:, None], bad, 0)), information_reward(bad)
    assert by_iv(known) > 5 * by_iv(lacking)
    assert by_gain(lacking) > 5 * by_gain(known)


def test_time_bins_have_units():
    assert [describe_seconds(seconds) for seconds in (45, 5400, 129_600, 864_000)] == [
        "45 seconds",
        "90 minutes",
        "36 hours",
        "10 days",
    ]


def test_a_seed_gives_the_same_features(bank):
    first, second = (search_features(bank, CONFIG, reward="gain", seed=4, evaluations=200).features for _ in range(2))
    assert first
    assert list(first.items()) == list(second.items())


def test_a_stopped_search_keeps_its_best_so_far(bank):
    stop = Event()
    stop.set()
    for found in (search_features(bank, CONFIG, stop=stop), search_features(bank, CONFIG, budget=0)):
        assert found.features
        assert any("stopped early" in note for note in found.notes)


def test_excluding_the_clickstream_leaves_this_bank_nothing(bank):
    config = Config.model_validate({"credit": {"exclude_clickstream": True}})
    assert search_features(bank, config, evaluations=64).features == {}


def test_too_few_labels_are_explained(tmp_path):
    with pytest.raises(UserError, match="at least 20 mature labels"):
        search_features(bank_history(tmp_path, 30), CONFIG)


def test_what_the_search_scores_is_what_its_config_file_computes(bank, tmp_path):
    survey, loans, chance = survey_sources(bank, CONFIG), split_loans(bank, CONFIG.labels, 0).loans, Random(0)
    evaluator = Evaluator(bank, loans, survey.fields)
    space = screen(evaluator, survey, 0)
    drawn = [space.draw(chance) for _ in range(100)]
    reached = [chance.choice(list(filter(None, space.neighbours(candidate)))) for candidate in drawn]
    features, names = named_features(drawn + reached, {})
    (tmp_path / "all.toml").write_text(config_text(Config(features=features), []))
    columns = feature_matrix(bank, load_config(tmp_path / "all.toml").features, loans).T
    for candidate, column in zip(names, columns, strict=True):
        values = evaluator.values(candidate)
        if candidate.part.aggregate in ("first", "last") and candidate.part.field in ("action", "shop"):
            # Categories are numbered differently, but must group the loans alike.
            pairs = np.nan_to_num([values, column], nan=-1)
            assert np.unique(pairs, axis=1).shape[1] == len(set(pairs[0])) == len(set(pairs[1]))
        else:
            np.testing.assert_array_equal(values, column)


def test_a_filtered_candidate_leaves_out_its_own_application(tmp_path):
    pairs = []
    for number, outcome in enumerate(["rejected", "approved", "rejected", "rejected"]):
        loan = {"applicant_id": "u", "application_id": f"a{number}", "event_id": f"e{number}"}
        midnight_ms = START_MS + number * DAY_MS
        pairs.append(("applications", loan | {"time": midnight_ms + 1000}))
        pairs.append(("outcomes", loan | {"time": midnight_ms, "outcome": outcome}))
    history, source = as_history(tmp_path, pairs), Source("outcomes", "applicant_id")
    loans = Loans(standing_applications(history).collect(), np.zeros(4, bool))
    evaluator = Evaluator(history, loans, survey_sources(history, CONFIG).fields)
    rejections = Part(source, (("outcome", ("rejected",)),), None, "count", "30d")
    assert list(evaluator.values(Candidate(rejections))) == [0, 1, 1, 2]


def test_information_value_is_about_zero_for_noise_and_sees_missing_values():
    chance = np.random.default_rng(0)
    bad = chance.random(3000) < 0.1
    noise = [Binning.fit(chance.random(3000), bad).information_value() for _ in range(200)]
    # Uncorrected, it would be about 0.033.
    assert abs(np.mean(noise)) < 0.005
    assert Binning.fit(np.where(bad & (chance.random(3000) < 0.5), np.nan, 1.0), bad).information_value() > 1


@pytest.mark.parametrize("common", [0.0, 100.0])
def test_a_common_value_leaves_the_rest_their_bins(common):
    values = np.array([common] * 950 + list(range(1, 51)))
    binning = Binning.fit(values, np.arange(1000) % 7 == 0)
    assert 950 in binning.bads + binning.goods
    assert list(binning.recount(values, np.arange(1000) % 7 == 0).bads) == list(binning.bads)


class WindowLover:
    """A trial in which only one window is rewards anything, and nothing is remembered."""

    def __init__(self):
        self.rewards, self.leaders, self.curve, self.batches = {}, [], [], []

    def evaluate(self, candidates):
        self.curve.append(None)
        self.batches.append([float(candidate.part.window == "7d") for candidate in candidates])
        return self.batches[-1]


def test_the_agent_learns_which_move_pays():
    filters = {(("action", (f"verb{number}",)),): {None: ["count", "since_last"]} for number in range(8)}
    offer = SourceOptions([f"{days}d" for days in range(1, 11)], filters)
    trial = WindowLover()
    agent = Agent(Space({Source("activity", "applicant_id"): offer}), trial, 0)
    for _ in range(59):
        agent.step()
    assert sum(trial.batches[4]) < BATCH * 0.4
    assert sum(trial.batches[-1]) > BATCH * 0.8
