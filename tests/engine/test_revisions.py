"""One application has one standing decision."""

import pytest

from tests.engine.cases import DAY, MINUTE, click, consent, dictated_bundle, outcome, submit
from tests.support.engines import NOW, Cluster

FEATURES = {
    "clicks": {"aggregate": "count", "window": "30d"},
    "applications": {"aggregate": "count", "on": "applications", "window": "30d"},
    "outcomes": {"aggregate": "count", "on": "outcomes", "window": "30d"},
    "on_device": {"aggregate": "count", "on": "applications", "by": "device", "window": "30d"},
}
START = NOW - 10 * MINUTE


@pytest.fixture
def cluster():
    return Cluster(dictated_bundle(FEATURES), partitions=2).warmed()


def scores(cluster):
    found = cluster.run().outputs["credit-scores"]
    return [(each["application_id"], each["revision"], *each["features"].values()) for each in found]


@pytest.mark.parametrize("again", [{"income": 900}, {"Income ": "900.0", "note": ""}])
def test_the_same_fields_again_change_nothing(cluster, again):
    cluster.send(submit("u", START, device="d", income=900))
    cluster.run().restart()
    cluster.send(submit("u", START + 1, device="D", **again), submit("u", NOW, "a2", device="d"))
    assert scores(cluster) == [("a1", 1, 0, 0, 0, 0), ("a2", 1, 0, 1, 0, 1)]


def test_a_revision_counts_what_came_since_but_not_itself_or_its_outcomes(cluster):
    cluster.send(submit("u", START, device="d"), outcome("u", START + 1, "rejected"), click("u", START + 2))
    cluster.send(submit("v", START + 3, "other", device="d"), submit("u", START + 4, device="d", income=1))
    cluster.send(submit("u", NOW, "a2", device="d"))
    assert sorted(scores(cluster)) == [
        ("a1", 1, 0, 0, 0, 0),
        ("a1", 2, 1, 0, 0, 1),
        ("a2", 1, 1, 1, 1, 2),
        ("other", 1, 0, 0, 0, 1),
    ]


def test_a_device_that_is_added_later_counts_the_application_from_then(cluster):
    cluster.send(submit("u", START), submit("u", START + 1, device="d"), submit("u", START + 2, device="d", income=1))
    cluster.run().send(submit("v", NOW, "a2", device="d"))
    assert scores(cluster)[-1] == ("a2", 1, 0, 0, 0, 1)


def test_an_outcome_dated_before_its_own_application_is_no_input_to_it(cluster):
    cluster.send(outcome("u", START, "rejected"), outcome("u", START, "overdue", "earlier"), submit("u", NOW))
    assert scores(cluster) == [("a1", 1, 0, 0, 1, None)]


def test_a_repeat_of_an_earlier_revision_does_not_bring_it_back(cluster):
    first = submit("u", START, income=1)
    cluster.send(first, submit("u", START + 1, income=2))
    cluster.run().send(first)
    assert [revision for _, revision, *_ in scores(cluster)] == [1, 2]
    assert not cluster.outputs["dead-letters"]


def test_a_version_dated_before_the_standing_one_is_a_dead_letter(cluster):
    cluster.send(submit("u", NOW, income=2))
    cluster.run().send(submit("u", START, income=1))
    assert len(scores(cluster)) == 1
    assert "out of date: revision 1" in cluster.outputs["dead-letters"][0]["error"]


def test_versions_of_one_time_stand_in_the_order_that_they_were_sent(cluster):
    cluster.send(submit("u", NOW, event_id="z", default=0.1), submit("u", NOW, event_id="a", default=0.2))
    found = cluster.run().outputs["credit-scores"]
    assert [(each["revision"], each["p_default"]) for each in found] == [(1, 0.1), (2, 0.2)]


def test_an_application_that_only_warmed_the_state_is_scored_when_it_is_sent_live(cluster):
    cluster.replay([submit("u", START, device="d")], warm=True)
    cluster.run().send(submit("u", NOW, device="d"), submit("u", NOW + 1, device="d"))
    assert scores(cluster) == [("a1", 1, 0, 0, 0, 0)]


@pytest.mark.parametrize(("draws", "rules"), [((0.9, 0.1), ["undrawn"]), ((0.1, 0.9), [])])
def test_the_standing_revision_decides_on_a_reminder_to_draw(cluster, draws, rules):
    cluster.send(consent("u", START), *[submit("u", START + n, draw=draw) for n, draw in enumerate(draws)])
    cluster.send(outcome("u", NOW, "approved"))
    assert [each["rule"] for each in cluster.wait(3 * DAY + MINUTE).outputs["interventions"]] == rules
