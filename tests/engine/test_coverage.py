"""Unknown is not zero: which windows the state vouches for."""

import pytest

from lendstream.engine.ports import TopicPartition
from lendstream.engine.state import keys
from lendstream.events.control import WARM_HEADER
from lendstream.events.partitioning import partition_of
from tests.engine.cases import DAY, HOUR, MINUTE, SECOND, click, consent, dictated_bundle, erase, outcome, submit
from tests.support.engines import NOW, Cluster

FEATURES = {
    "clicks_1h": {"aggregate": "count", "window": "1h"},
    "clicks_30d": {"aggregate": "count", "window": "30d"},
    "share": {"ratio": ["clicks_1h", "clicks_30d"]},
    "applications_7d": {"aggregate": "count", "on": "applications", "window": "7d"},
    "overdue_7d": {"aggregate": "count", "on": "outcomes", "where": {"outcome": "overdue"}, "window": "7d"},
    "device_clicks": {"aggregate": "count", "by": "device", "window": "1d"},
}
ON_ACTIVITY = ["clicks_1h", "clicks_30d", "share", "device_clicks"]
CUTOFFS = {"policy": {"cutoffs": {"approve_below": 0.1, "decline_from": 0.2}}}


def on(partition):
    return next(f"u{index}" for index in range(99) if partition_of(b"u%d" % index, 2) == partition)


@pytest.fixture
def cluster():
    return Cluster(dictated_bundle(FEATURES), CUTOFFS, partitions=2, owners=[[0], [1]])


def score(cluster, who="u", device="d"):
    cluster.wait(1).send(submit(who, cluster.now, f"a{len(cluster.outputs['credit-scores'])}", device=device))
    return cluster.wait(SECOND).outputs["credit-scores"][-1]


def traffic(time, who="early"):
    """Enough live events on each topic to show that it flows."""
    kinds = (lambda n: click(who, time + n), lambda n: submit(who, time + n, f"t{time + n}"))
    kinds += (lambda n: outcome(who, time + n, "rejected", f"t{time + n}"),)
    return [kind(n) for n in range(3) for kind in kinds]


def test_a_cold_state_refers(cluster):
    found = score(cluster)
    assert found["incomplete_features"] == list(FEATURES)
    assert found["decision"] == "refer"


def test_live_traffic_on_any_partition_starts_the_coverage_of_all(cluster):
    cluster.send(*traffic(NOW - 2 * DAY, on(0)))
    assert score(cluster, on(1))["incomplete_features"] == ["clicks_30d", "share", "applications_7d", "overdue_7d"]


def test_a_topic_that_nobody_writes_to_stays_incomplete(cluster):
    cluster.send(*[event for event in traffic(NOW - 40 * DAY) if "action" not in event])
    assert score(cluster)["incomplete_features"] == ON_ACTIVITY


def test_no_single_wrongly_dated_event_moves_the_coverage(cluster):
    cluster.send(click("wrong", NOW - 400 * DAY), submit("wrong", NOW - 400 * DAY))
    cluster.run().send(*traffic(NOW - MINUTE))
    assert score(cluster)["incomplete_features"] == list(FEATURES)


def test_backdated_outcomes_are_no_coverage(cluster):
    cluster.send(*[outcome(f"v{index}", NOW - 20 * DAY, "overdue") for index in range(9)])
    assert "overdue_7d" in score(cluster)["incomplete_features"]


def test_a_warm_replay_fills_the_state_silently(cluster):
    cluster.replay([click("u", NOW - 20 * DAY), submit("u", NOW - DAY, "old"), click("u", NOW - 1, "a1")], warm=True)
    assert not cluster.wait(20 * SECOND).outputs
    cluster.send(click("u", cluster.now - 1, "a1"))
    found, (step,) = score(cluster), cluster.outputs["dropoff-scores"]
    assert (found["features"]["clicks_30d"], found["features"]["applications_7d"]) == (3, 1)
    assert (found["incomplete_features"], found["decision"]) == ([], "approve")
    assert (step["step"], step["p_dropoff"]) == (2, 2e-6)


@pytest.mark.parametrize(("whole", "incomplete"), [(True, []), (False, ["clicks_30d", "share"])])
def test_a_history_covers_what_precedes_its_first_event_only_if_it_says_so(cluster, whole, incomplete):
    cluster.replay([click("u", NOW - 8 * DAY), submit("u", NOW, device="d")], whole=whole)
    assert cluster.run().outputs["credit-scores"][0]["incomplete_features"] == incomplete


@pytest.mark.parametrize(
    ("gap", "incomplete"),
    [
        (30 * SECOND, []),
        (MINUTE, ["clicks_1h", "share"]),
        (HOUR, ["clicks_1h", "share", "device_clicks"]),
        (7 * HOUR, ["clicks_1h", "share", "applications_7d", "overdue_7d", "device_clicks"]),
        (6 * DAY, list(FEATURES)),
    ],
)
def test_a_gap_after_a_warm_replay_counts_for_each_window_of_which_it_is_over_a_hundredth(cluster, gap, incomplete):
    cluster.replay([click("u", NOW - 90 * DAY)], until=NOW - gap, warm=True)
    cluster.run().send(*traffic(NOW))
    assert score(cluster)["incomplete_features"] == incomplete
    cluster.wait(30 * DAY)
    assert score(cluster)["incomplete_features"] == []


def test_a_topic_may_be_quiet_for_a_while_after_a_warm_replay(cluster):
    cluster.warmed().wait(14 * MINUTE)
    assert score(cluster)["incomplete_features"] == []
    cluster.wait(2 * MINUTE)
    assert score(cluster)["incomplete_features"] == ["clicks_1h", "share"]


def test_a_test_application_does_not_hide_a_later_gap(cluster):
    cluster.warmed().send(submit("tester", NOW))
    cluster.wait(3 * DAY).send(*traffic(cluster.now))
    assert "applications_7d" in score(cluster)["incomplete_features"]


def test_a_warm_replay_can_run_while_live_traffic_flows(cluster):
    both = click("u", NOW - MINUTE, "a1")
    cluster.send(*traffic(NOW - HOUR), both, consent("u", NOW - MINUTE))
    history = [click("u", NOW - days * DAY) for days in (400, 20, 10)] + [submit("u", NOW - 3 * DAY, "old"), both]
    cluster.run().replay(history, warm=True, close=False, per_mark=3)
    assert score(cluster)["decision"] == "refer"
    cluster.mark("done", NOW - 30 * MINUTE)
    found = score(cluster)
    assert (found["features"]["clicks_30d"], found["features"]["applications_7d"]) == (3, 2)
    assert (found["incomplete_features"], found["decision"]) == ([], "approve")
    assert not cluster.outputs["dead-letters"]
    assert [each["rule"] for each in cluster.wait(30 * MINUTE).outputs["interventions"]] == ["review"] * 4 + ["stalled"]


def test_a_warm_replays_erasure_leaves_later_live_events_alone(cluster):
    cluster.warmed().send(click("u", NOW - 1))
    cluster.run().send(click("u", NOW - 2 * DAY), erase("u", NOW - DAY), headers=[WARM_HEADER])
    cluster.run().send(click("u", NOW - 3 * DAY), headers=[WARM_HEADER])
    assert score(cluster)["features"]["clicks_30d"] == 1


@pytest.mark.parametrize("entity_partition", [0, 1])
def test_lost_input_counts_for_its_topic_and_for_every_partitions_entities(cluster, entity_partition):
    device = next(f"d{n}" for n in range(99) if keys.owner(keys.entity("device", b"sd%d" % n), 2) == entity_partition)
    cluster.warmed().send(*traffic(NOW))
    cluster.wait(HOUR).restart(cluster.owners)
    cluster.engines[0].note_gap(TopicPartition("activity", 0), cluster.now)
    assert score(cluster, on(0), device)["incomplete_features"] == ON_ACTIVITY
    assert score(cluster, on(1), device)["incomplete_features"] == ["device_clicks"]
    cluster.mark("done", cluster.now)
    assert score(cluster, on(0), device)["incomplete_features"] == []


@pytest.mark.parametrize(
    ("sent", "incomplete"),
    [
        (click("u", NOW - MINUTE, action="pay", amount="1,200", device="d"), ["paid_1h", "least_1d", "device_paid"]),
        (click("u", NOW - 2 * HOUR, action="pay", amount="$5"), ["least_1d"]),
        (click("u", NOW - MINUTE, action="browse", amount="lots"), []),
        (click("u", NOW - MINUTE, action="pay", amount=" 12.5", device="d"), []),
        (click("u", NOW - MINUTE, action="pay", amount="N/A", device="d"), []),
    ],
)
def test_a_feature_that_had_to_skip_an_unreadable_number_is_incomplete(sent, incomplete):
    paid = {"aggregate": "sum", "field": "amount", "where": {"action": "pay"}, "window": "1h"}
    features = {
        "paid_1h": paid,
        "least_1d": paid | {"aggregate": "min", "window": "1d"},
        "device_paid": paid | {"by": "device"},
        "clicks_1h": FEATURES["clicks_1h"],
    }
    cluster = Cluster(dictated_bundle(features), CUTOFFS).warmed()
    cluster.send(click("u", NOW - 9, action="pay", amount=7), sent)
    found = score(cluster)
    assert (found["incomplete_features"], found["decision"]) == (incomplete, "refer" if incomplete else "approve")


def test_behind_an_open_transaction_an_application_waits_and_is_then_referred():
    cluster = Cluster(dictated_bundle(FEATURES), CUTOFFS | {"engine": {"entity_timeout": "10s"}}).warmed()
    cluster.send(click("busy", NOW, "a1"))
    cluster.run().hidden_from["activity", 0] = len(cluster.logs["activity", 0])
    cluster.send(click("u", NOW + 1), submit("u", NOW + 2))
    assert not cluster.wait(10 * SECOND).outputs["credit-scores"]
    (found,) = cluster.wait(1).outputs["credit-scores"]
    assert (found["decision"], found["incomplete_features"]) == ("refer", ["clicks_1h", "clicks_30d", "share"])
    assert [each["rule"] for each in cluster.wait(HOUR).outputs["interventions"]] == ["review"]
    cluster.hidden_from.clear()
    assert [each["rule"] for each in cluster.wait(2 * SECOND).outputs["interventions"]] == ["review", "stalled"]


def test_an_application_behind_a_brief_transaction_counts_what_it_hid():
    cluster = Cluster(dictated_bundle(FEATURES), CUTOFFS).warmed()
    cluster.hidden_from["activity", 0] = len(cluster.logs["activity", 0])
    cluster.send(click("u", NOW + 1), submit("u", NOW + 2))
    cluster.wait(SECOND).hidden_from.clear()
    (found,) = cluster.run().outputs["credit-scores"]
    assert (found["decision"], found["features"]["clicks_1h"]) == ("approve", 1)
