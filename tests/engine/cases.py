"""Short ways to write events, and models whose answers the events dictate."""

import itertools
from types import SimpleNamespace

from lendstream.config import Config
from lendstream.models.bundle import Bundle
from tests.support.engines import NOW

SECOND, MINUTE, HOUR, DAY = 1000, 60_000, 3_600_000, 86_400_000
# A midnight in UTC, long before the tests' wall clock.
PAST = NOW - 8 * HOUR - 400 * DAY
NOON = PAST + 12 * HOUR

FEATURES = {
    "clicks_1h": {"aggregate": "count", "window": "1h"},
    "spend_7d": {"aggregate": "sum", "field": "amount", "window": "7d"},
    "last_action": {"aggregate": "last", "field": "action", "window": "7d"},
    "spend_per_click": {"ratio": ["spend_7d", "clicks_1h"]},
    "people_on_device": {
        "aggregate": "distinct",
        "field": "applicant_id",
        "by": "device",
        "on": "applications",
        "window": "30d",
    },
    "device_clicks": {"aggregate": "count", "by": "device", "window": "1d"},
}
_ids = itertools.count()


def _event(who, time, event_id=None, attributes=None, **fields):
    fields = {name: value for name, value in fields.items() if value is not None}
    return {
        "event_id": event_id or f"e{next(_ids):07}",
        "applicant_id": who,
        "time": time,
        "attributes": attributes or {},
        **fields,
    }


def click(who, time, application=None, event_id=None, action="click", **attributes):
    return _event(who, time, event_id, attributes, action=action, application_id=application)


def submit(who, time, application="a1", event_id=None, **attributes):
    return _event(who, time, event_id, attributes, application_id=application)


def outcome(who, time, name, application="a1"):
    return _event(who, time, outcome=name, application_id=application)


def consent(who, time, email=True, time_zone=None):
    return _event(who, time, consent={"email": email}, time_zone=time_zone)


def erase(who, time):
    return _event(who, time, erase=True)


def traces(cluster, person):
    """The keys of the stored records that name the person."""
    return [key for store in cluster.stores.values() for key, value in store.items() if person.encode() in key + value]


class DictatedDropoff:
    """The risk is the `risk` attribute, plus a trace of the steps remembered, which shows a lost memory."""

    vocabulary = None

    def score(self, memories, journeys, events):
        memories, risks = list(memories), []
        for journey, event in zip(journeys, events, strict=True):
            memories[journey] += b"."
            risks.append((event.attributes or {}).get("risk", 0) + len(memories[journey]) / 1e6)
        return memories, risks


class DictatedReturns:
    """Whoever last did a plain "click" is gone. Others' risk follows from their last score and their summary."""

    def score(self, silences):
        return [
            0.9 if each.last_action == "click" else min(1, each.p_dropoff + each.pauses / 10 + each.visit_steps / 1e3)
            for each in silences
        ]


class DictatedCredit:
    name = "dictated"

    def __init__(self, features):
        self.inputs = [SimpleNamespace(source="feature", name=name) for name in features]

    def score(self, attributes, features, untrusted):
        return [
            SimpleNamespace(
                p_approve=0.5,
                p_draw=row.get("draw", 0.9),
                p_default=row.get("default", 0.01),
                targets={},
                reasons=[],
                points=None,
            )
            for row in attributes
        ]


def dictated_bundle(features=FEATURES, version="v1"):
    features = Config.model_validate({"features": features}).features
    return Bundle(version, features, DictatedCredit(features), DictatedDropoff(), returns=DictatedReturns())


def random_events(random, people=8, count=150):
    """Journeys, applications and outcomes that crowd the edges of windows, stalls and quiet hours."""
    events, time = [], PAST
    gaps = [0, 0, 1, SECOND, 10 * MINUTE, 30 * MINUTE, 30 * MINUTE + 1, HOUR, 5 * HOUR, DAY, 7 * DAY, 50 * DAY]
    for _ in range(count):
        time += random.choices(gaps, [9, 9, 3, 9, 9, 3, 2, 3, 3, 2, 1, 0.4])[0]
        who, device = f"u{random.randrange(people)}", random.choice([None, "d1", "d2", 3])
        application = f"{who}-{random.randrange(4)}"
        kind = random.choices(
            ["step", "use", "submit", "outcome", "consent", "erase", "repeat"], [9, 3, 2, 3, 2, 0.15, 1]
        )[0]
        if kind == "step":
            events.append(
                click(who, time, application, action=random.choice("abc"), risk=random.random() / 3, device=device)
            )
        elif kind == "use":
            events.append(click(who, time, amount=random.randrange(100), device=device))
        elif kind == "submit":
            events.append(
                submit(who, time, application, device=device, draw=random.random(), default=random.random() / 3)
            )
            events.append(outcome(who, time + random.choice([1, HOUR]), "approved", application))
        elif kind == "outcome":
            events.append(outcome(who, time, random.choice(["drawn", "abandoned", "rejected"]), application))
        elif kind == "consent":
            events.append(
                consent(who, time, random.random() < 0.9, random.choice([None, "Asia/Tokyo", "America/Lima"]))
            )
        elif kind == "erase":
            events.append(erase(who, time))
        elif events:
            events.append(random.choice(events))
    return events
