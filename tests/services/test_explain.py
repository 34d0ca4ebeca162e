import json
import shutil
from dataclasses import asdict

import pytest

from lendstream.config import load_config
from lendstream.engine.deployment import Deployment
from lendstream.engine.policy.assessment import Assessor, Case
from lendstream.events.encoding import output_id
from lendstream.history.reader import History
from lendstream.models.bundle import Bundle
from lendstream.services.recorder.archive import deployment_file
from lendstream.times import format_time
from tests.support import messages
from tests.support.histories import event, write_lines

POLICY = "[policy.cutoffs]\napprove_below = 0.999\ndecline_from = 0.9999\n"


class Lender:
    """Scores one application's versions as a worker would, and explains them."""

    def __init__(self, lendstream, folder, bundle_path, history_path):
        self._lendstream, self._folder, self._bundle_path = lendstream, folder, bundle_path
        self.config_file = folder / "policy.toml"
        self.config_file.write_text(POLICY)
        self._bundle, self._config = Bundle.load(bundle_path), load_config(self.config_file)
        history = History.open(history_path)
        some_id = history.scan("applications", ()).select("application_id").max().collect().item()
        self.sound = history.submissions(some_id)[0].attributes
        self.events, self.scores, self.outcomes = [], [], []

    def submit(self, attributes, scored_as=None):
        self.events.append(sent := event(len(self.events), "u1", application_id="a1", attributes=attributes))
        case = Case(scored_as or attributes, dict.fromkeys(self._bundle.features))
        (assessment,) = Assessor(self._bundle, self._config).assess([case])
        score_id = output_id("credit-scores", "u1", sent["event_id"])
        versions = {"bundle": self._bundle.version, "policy": self._config.policy_version, "revision": len(self.events)}
        self.scores.append(messages.output(score_id, time=format_time(sent["time"]), **versions, **asdict(assessment)))
        return self.scores[-1]

    def explain(self, *options):
        tables = {"applications": self.events, "outcomes": self.outcomes, "credit-scores": self.scores}
        folder = write_lines(self._folder / "history", **{topic: rows for topic, rows in tables.items() if rows})
        return self._lendstream("explain", "a1", "--history", folder, "--bundle", self._bundle_path, *options)


@pytest.fixture
def lender(lendstream, tmp_path, bundle, history):
    return Lender(lendstream, tmp_path, bundle, history)


def rows_of(text, first_word):
    return [line.split() for line in text.splitlines() if line.split()[:1] == [first_word]]


def test_an_override_is_shown_with_who_made_it_and_why(lender):
    lender.submit(lender.sound)
    said = {"Decided_By": 17, "reason": "suspected fraud"}
    lender.outcomes.append(event(5, "u1", application_id="a1", outcome="rejected", attributes=said))

    (line,) = [line for line in lender.explain().splitlines() if line.startswith("Final decision")]

    assert (
        line
        == f"Final decision: rejected by 17 at {format_time(lender.outcomes[0]['time'])} (suspected fraud), an override"
    )


def test_each_revision_shows_its_values_as_sent_and_as_read(lender):
    lender.submit(lender.sound | {"income": "2,100"})
    lender.submit(lender.sound | {"income": " 2100"})
    text = lender.explain("--config", lender.config_file)

    assert rows_of(text, "income") == [
        ["income", '"2,100"', "missing", "not", "a", "number"],
        ["income", '"', '2100"', "2100"],
    ]
    assert rows_of(text, "Revision") == [
        ["Revision", "1,", "which", "does", "not", "stand"],
        ["Revision", "2,", "which", "stands"],
    ]
    assert text.splitlines()[-1].split()[3:5] == ["income", "approve"]
    for explanation in map(json.loads, lender.explain("--config", lender.config_file, "--json").splitlines()):
        assert {"p_default", "reasons", "input_issues", "decision"} <= set(explanation["recomputed"])


def test_a_recorded_history_needs_neither_the_bundle_nor_the_config(lender, lendstream, tmp_path, bundle):
    lender.submit(lender.sound)
    folder = write_lines(tmp_path / "recorded", applications=lender.events, **{"credit-scores": lender.scores})
    loaded = Bundle.load(bundle)
    shutil.copytree(bundle, folder / "bundles" / loaded.version)
    path, content = deployment_file(Deployment.first(loaded, load_config(lender.config_file)))
    (folder / path).parent.mkdir()
    (folder / path).write_bytes(content)
    assert "decision" in json.loads(lendstream("explain", "a1", "--history", folder, "--json"))["recomputed"]


def test_a_changed_decision_is_found_if_the_policy_is_known(lender):
    lender.submit(lender.sound)["decision"] = "decline"
    assert "The decision and the input issues were not computed again" in lender.explain()
    with pytest.raises(SystemExit, match="not what its bundle gives"):
        lender.explain("--config", lender.config_file)
    lender.config_file.write_text(POLICY.replace("0.999\n", "0.5\n"))
    with pytest.raises(SystemExit, match="but --config is policy"):
        lender.explain("--config", lender.config_file)


def test_a_score_of_the_first_release_is_reproduced_as_that_release_read_it(lender):
    score = lender.submit(lender.sound | {"income": "2,100"}, scored_as=lender.sound | {"income": None})
    lender.submit(lender.sound | {"income": "2100"}, scored_as=lender.sound | {"income": None})
    for each in lender.scores:
        del each["revision"], each["input_issues"]
        each |= {"decision": "approve", "rule": "approve_below: p_default is below 0.999"}
    unreadable, as_text = map(json.loads, lender.explain("--config", lender.config_file, "--json").splitlines())

    assert {"name": "income", "sent": "2100", "read": None, "problem": None} in as_text["fields"]
    assert "p_default" in as_text["recomputed"]
    assert "This release would give: refer (input: income is not a number)" in unreadable["notes"][-1]
    score["p_default"] /= 2
    with pytest.raises(SystemExit, match="not what its bundle gives"):
        lender.explain()


def test_verify_drops_the_missing_codes_that_the_workers_dropped(lendstream, tmp_path):
    from tests.support.workers import write_feature_bundle

    feature = {"aggregate": "sum", "field": "amount", "on": "applications", "window": "30d"}
    bundle = write_feature_bundle(tmp_path / "bundle", {"asked": feature})
    (config := tmp_path / "policy.toml").write_text("[fields.amount]\nmissing = [-999]\n")
    events = [
        event(day, "u1", application_id=f"a{day}", attributes={"amount": x}) for day, x in enumerate((5, -999, 7))
    ]
    score = messages.credit_score(
        output_id("credit-scores", "u1", events[-1]["event_id"]),
        bundle=Bundle.load(bundle).version,
        policy=load_config(config).policy_version,
        revision=1,
        features={"asked": 5},
    )
    folder = write_lines(tmp_path / "history", applications=events, **{"credit-scores": [score]})
    assert lendstream("verify", "--history", folder, "--bundle", bundle, "--config", config) == ""
    with pytest.raises(SystemExit, match="differ for no known cause"):
        lendstream("verify", "--history", folder, "--bundle", bundle)
