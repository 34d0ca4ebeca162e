"""Changing the deployment over existing state."""

import pytest

from lendstream.config import Config
from lendstream.engine.engine import Engine
from lendstream.engine.ports import FetchResult
from lendstream.engine.state import keys
from lendstream.engine.state.table import encode
from lendstream.errors import UserError
from tests.engine.cases import FEATURES, HOUR, MINUTE, SECOND, click, dictated_bundle, erase, submit, traces
from tests.support.engines import NOW, Cluster

BUNDLES = {
    "v1": dictated_bundle(),
    "narrow": dictated_bundle({"most": {"aggregate": "max", "field": "amount", "window": "2d"}}, "narrow"),
    "wider": dictated_bundle(FEATURES | {"fees": {"aggregate": "sum", "field": "fee", "window": "1h"}}, "wider"),
    "longer": dictated_bundle({"clicks_90d": {"aggregate": "count", "window": "90d"}}, "longer"),
    "by_email": dictated_bundle({"n": FEATURES["people_on_device"] | {"by": "email"}}, "by_email"),
}


@pytest.fixture
def cluster():
    cluster = Cluster(BUNDLES["v1"], bundles=BUNDLES.values()).warmed()
    cluster.send(click("u", NOW - MINUTE, "journey", amount=5, fee=1))
    return cluster.run()


def score(cluster, topic="credit-scores"):
    cluster.send(submit("u", cluster.now, f"a{len(cluster.outputs['credit-scores'])}", device="d"))
    return cluster.run().outputs[topic][-1]


def promote(cluster, version, config=None, **options):
    config = None if config is None else Config.model_validate(config)
    cluster.deploy(cluster.deployment.promote(BUNDLES.get(version), config, **options))
    return cluster


def cutoffs(limit):
    return {"policy": {"cutoffs": {"approve_below": limit, "decline_from": limit}}}


def test_promotion_and_rollback_keep_the_state_and_survive_restarts(cluster):
    promote(cluster, "narrow").run().restart()
    found = score(cluster)
    assert (found["bundle"], found["features"]) == ("narrow", {"most": 5})
    cluster.wait(SECOND).deploy(cluster.deployment.roll_back())
    found = score(cluster)
    assert (found["bundle"], found["features"]["people_on_device"], found["incomplete_features"]) == ("v1", 1, [])
    with pytest.raises(UserError, match="none to go back to"):
        cluster.deployment.roll_back()


def test_the_policy_changes_with_no_restart_and_a_rollback_undoes_it_with_its_bundle(cluster):
    assert "decision" not in score(cluster)
    assert score(promote(cluster, None, cutoffs(0.5)))["decision"] == "approve"
    assert score(promote(cluster, "narrow", cutoffs(0.001)))["decision"] == "decline"
    cluster.deploy(cluster.deployment.roll_back())
    assert score(cluster)["decision"] == "approve"


@pytest.mark.parametrize(("version", "lacking"), [("wider", "fees"), ("longer", "clicks_90d")])
def test_a_bundle_that_the_state_cannot_serve_needs_consent(cluster, version, lacking):
    with pytest.raises(UserError, match=rf"does not hold, for: {lacking}.*--accept-incomplete"):
        promote(cluster, version)
    assert score(promote(cluster, version, accept_incomplete=True))["incomplete_features"] == [lacking]


def test_a_record_that_is_no_deployment_is_a_dead_letter_and_the_old_one_goes_on(cluster):
    cluster.write("control", 0, {"command": "dance"})
    assert score(cluster)["bundle"] == "v1"
    assert [letter["error"] for letter in cluster.outputs["dead-letters"]] == ["not a deployment"]


def test_nothing_is_scored_before_there_is_a_deployment():
    cluster = Cluster(BUNDLES["v1"])
    cluster.logs.clear()
    cluster.send(submit("u", NOW))
    assert not cluster.wait(MINUTE).outputs
    cluster.deploy(cluster.deployment)
    assert len(cluster.run().outputs["credit-scores"]) == 1


def test_the_host_is_asked_only_for_the_newest_deployments_bundles(cluster):
    promote(cluster, "narrow").deploy(cluster.deployment.shadow(BUNDLES["wider"]))
    log = cluster.logs["control", 0]
    engine = Engine(cluster.stores, 1, {})
    assert engine.bundles_needed([FetchResult("control", 0, log[1:], 3, 3, 3)]) == {"narrow", "wider"}


def test_a_challenger_scores_on_its_own_topic_and_fills_its_windows(cluster):
    cluster.deploy(cluster.deployment.shadow(BUNDLES["wider"]))
    shadow = score(cluster, "shadow-scores")
    assert (shadow["bundle"], shadow["incomplete_features"]) == ("wider", ["fees"])
    assert "fees" not in cluster.outputs["credit-scores"][0]["features"]
    cluster.send(*[event for who in "vwx" for event in (click(who, NOW), submit(who, NOW))])
    cluster.wait(2 * HOUR).send(click("u", cluster.now - 1, fee=2))
    found = score(promote(cluster, "wider"))
    assert (found["bundle"], found["features"]["fees"], found["incomplete_features"]) == ("wider", 2, [])
    assert len(cluster.outputs["shadow-scores"]) == 4


@pytest.mark.parametrize("erased_at_once", [False, True])
def test_a_stopped_challengers_entities_keep_nobody(cluster, erased_at_once, monkeypatch):
    monkeypatch.setattr("lendstream.engine.stages.entities.SWEPT_PER_STEP", 1)
    cluster.deploy(cluster.deployment.shadow(BUNDLES["by_email"]))
    cluster.send(*[submit(f"person{index}", NOW, device="d", email=f"e{index}") for index in range(5)])
    cluster.run().deploy(cluster.deployment.shadow(None))
    if erased_at_once:
        cluster.send(erase("person4", NOW))
        assert traces(cluster.run(), "person4") == []
    for _ in range(7):
        cluster.step()
    assert [key for key in cluster.personal_keys() if b"eemail" in key] == []


def test_a_parked_application_is_scored_by_the_bundle_that_serves_when_it_is_whole():
    cluster = Cluster(BUNDLES["v1"], partitions=2, owners=[[0], [1]], bundles=BUNDLES.values())
    cluster.send(*[event for who in "uvwx" for event in (click(who, NOW - 1, amount=3), submit(who, NOW, device=who))])
    cluster.step(0)
    assert cluster.engines[0].status()[0].parked
    promote(cluster, "narrow")
    assert [each["features"] for each in cluster.wait(SECOND).outputs["credit-scores"]] == [{"most": 3}] * 4


def test_state_of_a_newer_format_is_refused(cluster):
    cluster.stores[0][keys.PROGRESS] = encode([3, "unknown"])
    with pytest.raises(UserError, match="has format 3"):
        cluster.restart()
