"""Changing bundles over existing state."""

import pytest

from lendstream.engine import keys
from lendstream.engine.table import encode
from lendstream.errors import UserError
from tests.engine.cases import DAY, FEATURES, HOUR, MINUTE, SECOND, click, dictated_bundle, submit
from tests.support.engines import NOW, Cluster

BUNDLES = {
    "v1": dictated_bundle(),
    "narrow": dictated_bundle({"most": {"aggregate": "max", "field": "amount", "window": "2d"}}, "narrow"),
    "wider": dictated_bundle(FEATURES | {"fees": {"aggregate": "sum", "field": "fee", "window": "1h"}}, "wider"),
    "longer": dictated_bundle({"clicks_90d": {"aggregate": "count", "window": "90d"}}, "longer"),
}


def load(version):
    if version not in BUNDLES:
        raise UserError(f"bundle {version} is damaged")
    return BUNDLES[version]


@pytest.fixture
def cluster():
    cluster = Cluster(BUNDLES["v1"], load_bundle=load)
    cluster.send(click("u", NOW - 100 * DAY), click("u", NOW - MINUTE, "journey", amount=5, fee=1))
    return cluster.run()


def score(cluster, topic="credit-scores"):
    cluster.send(submit("u", cluster.now, device="d"))
    return cluster.run().outputs[topic][-1]


def test_promotion_and_rollback_keep_the_state_and_survive_restarts(cluster):
    cluster.command(command="promote", bundle="narrow")
    cluster.run().restart()
    assert (score(cluster)["bundle"], score(cluster)["features"]) == ("narrow", {"most": 5})
    cluster.wait(SECOND).command(command="rollback")
    found = score(cluster)
    assert (found["bundle"], found["features"]["people_on_device"], found["incomplete_features"]) == ("v1", 1, [])
    cluster.command(command="rollback")
    assert score(cluster)["bundle"] == "v1"


@pytest.mark.parametrize(
    ("command", "cause"),
    [
        ({"command": "promote", "bundle": "broken"}, "is damaged"),
        ({"command": "promote", "bundle": "wider"}, "does not hold, for: fees"),
        ({"command": "promote", "bundle": "longer"}, "does not hold, for: clicks_90d"),
        ({"command": "rollback"}, "none to go back to"),
        ({"command": "dance"}, "not a command"),
    ],
)
def test_a_command_that_cannot_be_followed_is_refused_and_the_old_bundle_goes_on(cluster, command, cause):
    cluster.command(**command)
    assert score(cluster)["bundle"] == "v1"
    assert cause in cluster.outputs["dead-letters"][0]["error"]


def test_a_challenger_scores_on_its_own_topic_and_fills_its_windows(cluster):
    cluster.command(command="shadow", bundle="wider")
    shadow = score(cluster, "shadow-scores")
    assert (shadow["bundle"], shadow["incomplete_features"]) == ("wider", ["fees"])
    assert "fees" not in cluster.outputs["credit-scores"][0]["features"]
    cluster.wait(2 * HOUR).send(click("u", cluster.now - 1, fee=2))
    cluster.command(command="promote", bundle="wider")
    found = score(cluster)
    assert (found["bundle"], found["features"]["fees"], found["incomplete_features"]) == ("wider", 2, [])
    assert len(cluster.outputs["shadow-scores"]) == 1


def test_starting_with_a_bundle_that_the_state_cannot_serve_needs_consent(cluster):
    cluster.bundle = BUNDLES["longer"]
    with pytest.raises(UserError, match=r"clicks_90d.*--accept-incomplete"):
        cluster.restart()
    cluster.options["accept_incomplete"] = True
    cluster.restart()
    assert score(cluster)["incomplete_features"] == ["clicks_90d"]


def test_a_parked_application_is_scored_by_the_bundle_that_serves_when_it_is_whole():
    cluster = Cluster(BUNDLES["v1"], partitions=2, owners=[[0], [1]], load_bundle=load)
    cluster.send(*[event for who in "uvwx" for event in (click(who, NOW - 1, amount=3), submit(who, NOW, device=who))])
    cluster.step(0)
    assert cluster.engines[0].status()[0].parked
    cluster.command(command="promote", bundle="narrow")
    assert [each["features"] for each in cluster.wait(SECOND).outputs["credit-scores"]] == [{"most": 3}] * 4


def test_state_of_a_newer_format_is_refused(cluster):
    cluster.stores[0][keys.PROGRESS] = encode([2, "unknown"])
    with pytest.raises(UserError, match="has format 2"):
        cluster.restart()
