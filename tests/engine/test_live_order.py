"""Live traffic from wrong clocks, while open transactions hide topics, fetches fall short and workers restart."""

import pytest

from lendstream.events.topics import ACTIVITY, INPUT_TOPICS, OUTCOMES
from tests.engine.cases import HOUR, MINUTE, SECOND, click, consent, dictated_bundle, outcome, submit
from tests.support.engines import Cluster

FEATURES = {
    "clicks": {"aggregate": "count", "window": "1d"},
    "device_clicks": {"aggregate": "count", "window": "1d", "by": "device"},
}
CLOCK_ERRORS = (0, 0, -HOUR, -20 * SECOND, 2 * MINUTE)


@pytest.mark.parametrize("seed", range(100))
def test_a_feature_holds_the_applicants_earlier_events_or_is_flagged(seed):
    cluster = Cluster(dictated_bundle(FEATURES), partitions=2, owners=[[0], [1]], seed=seed).warmed()
    random, people = cluster.random, [f"u{number}" for number in range(40)]
    for person in people:
        place = random.choice([ACTIVITY, *INPUT_TOPICS]), random.randrange(2)
        if random.random() < 0.3 and cluster.hidden_from.pop(place, None) is None:
            cluster.hidden_from[place] = len(cluster.logs[place])
        if random.random() < 0.2:
            cluster.restart(random.choice([[[0], [1]], [[0, 1]]]))
        error = random.choice(CLOCK_ERRORS)
        cluster.send(consent(person, cluster.now + error), click(person, cluster.now + error, device=person))
        cluster.now += 2
        cluster.send(submit(person, cluster.now + error, f"of-{person}", device=person))
        for _ in range(random.randrange(3)):
            cluster.step(random.randrange(len(cluster.engines)), lambda place: random.randrange(3))
        cluster.now += 1
        if random.random() < 0.7:
            cluster.wait(random.choice([1, 300, 5 * SECOND]))
    cluster.hidden_from.clear()
    scores = cluster.wait(3 * MINUTE).wait(MINUTE).outputs["credit-scores"]
    assert sorted(score["applicant_id"] for score in scores) == sorted(people)
    for score in scores:
        for name in FEATURES.keys() - set(score["incomplete_features"]):
            assert score["features"][name] == 1, (name, score["time"], score["incomplete_features"])


def test_a_short_fetch_of_one_slow_clocks_events_is_not_taken_for_old_data():
    cluster = Cluster(dictated_bundle(FEATURES)).warmed()
    cluster.send(click("other", cluster.now - HOUR + 5), click("u", cluster.now - HOUR))
    cluster.now += 2
    cluster.send(submit("u", cluster.now - HOUR))
    cluster.step(most=lambda place: 1)
    (score,) = cluster.wait(SECOND).outputs["credit-scores"]
    assert (score["features"]["clicks"], score["incomplete_features"]) == (1, [])


def test_a_slow_clocks_hidden_events_are_flagged_while_another_topic_is_blocked_for_long():
    cluster = Cluster(dictated_bundle(FEATURES)).warmed()
    cluster.hidden_from[OUTCOMES, 0] = len(cluster.logs[OUTCOMES, 0])
    cluster.send(outcome("other", cluster.now, "approved"))
    cluster.wait(20 * SECOND).hidden_from[ACTIVITY, 0] = len(cluster.logs[ACTIVITY, 0])
    cluster.send(click("u", cluster.now - HOUR))
    cluster.now += 2
    cluster.send(submit("u", cluster.now - HOUR))
    (score,) = cluster.wait(SECOND).outputs["credit-scores"]
    assert "clicks" in score["incomplete_features"]
