import json
import multiprocessing
from collections import defaultdict

import pytest

from lendstream.config import Config
from lendstream.errors import UserError
from lendstream.history.reader import History
from lendstream.models.bundle import Bundle
from lendstream.simulator.local_replay import replay_outputs
from tests.support.histories import event, write_lines
from tests.support.workers import write_feature_bundle


@pytest.fixture
def replay(lendstream, tmp_path):
    bundle = write_feature_bundle(tmp_path / "bundle", {"logins": {"aggregate": "count", "window": "9d"}})
    (tmp_path / "history").mkdir()
    write_lines(
        tmp_path / "history",
        applications=[event(1, "erased", application_id="a1"), event(1, "kept", application_id="a2"), {"no": "event"}],
        applicants=[event(2, "erased", erase=True)],
    )
    return lambda *options: lendstream("replay", tmp_path / "history", "--bundle", bundle, *options)


def test_an_erased_person_is_not_scored_and_a_bad_row_is_a_dead_letter(replay, tmp_path):
    replay("--out", tmp_path / "out")
    score, letter = (
        json.loads((tmp_path / f"out/{topic}.jsonl").read_text()) for topic in ("credit-scores", "dead-letters")
    )
    assert (score["applicant_id"], score["features"], score["p_default"]) == ("kept", {"logins": 0}, None)
    assert (letter["topic"], letter["offset"]) == ("applications", 3)


def test_overwrite_replaces_only_earlier_outputs(replay, tmp_path):
    replay("--out", tmp_path / "out")
    with pytest.raises(SystemExit, match="already exists"):
        replay("--out", tmp_path / "out")
    replay("--out", tmp_path / "out", "--overwrite")
    with pytest.raises(SystemExit, match="which this command did not write"):
        replay("--out", tmp_path / "history", "--overwrite")
    assert (tmp_path / "history/applications.jsonl").exists()


def test_several_processes_give_the_outputs_of_one_with_each_applicants_scores_in_order(history, bundle):
    def by_topic_and_applicant(partitions):
        found, used = defaultdict(list), set()
        for result in replay_outputs(History.open(history), Bundle.load(bundle), Config(), partitions):
            for (topic, partition), outputs in result.outputs.items():
                used.add(partition)
                for key, value in outputs:
                    found[topic, key].append(value)
        assert used == set(range(partitions))
        return {key: sorted(values) if key[0] == "interventions" else values for key, values in found.items()}

    assert by_topic_and_applicant(3) == by_topic_and_applicant(1)


def test_a_process_that_dies_or_refuses_ends_the_replay_with_a_message(history, bundle):
    opened, loaded, before = History.open(history), Bundle.load(bundle), set(multiprocessing.active_children())
    steps = replay_outputs(opened, loaded, Config(), partitions=2)
    next(steps)
    (set(multiprocessing.active_children()) - before).pop().kill()
    with pytest.raises(UserError, match="ended with code -9"):
        list(steps)
    rule = {"trigger": "review", "limits": {"absent": 1}}
    with pytest.raises(UserError, match="the feature 'absent'"):
        list(replay_outputs(opened, loaded, Config.model_validate({"policy": {"rules": {"r": rule}}}), partitions=2))
    assert set(multiprocessing.active_children()) == before
