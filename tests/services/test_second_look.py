from types import SimpleNamespace

import pytest

from lendstream.events import Intervention
from lendstream.services.dispatcher.second_look import SecondLook
from lendstream.times import DAY_MS, HOUR_MS, format_time
from tests.support.kafka import as_bytes
from tests.support.messages import event, intervention

NOW_MS = 1_800_000_000_000


def update(hours, **fields):
    return "applicants", event(time=NOW_MS + hours * HOUR_MS, **fields)


def outcome(name):
    return "outcomes", event(application_id="a1", outcome=name)


SUBMITTED = "applications", event(application_id="a1")
PAUSED = "control", {"command": "pause", "paused": True}
NO, YES = {"sms": False}, {"sms": True}


def looking_at(*news):
    second_look = SecondLook()
    for topic, message in news:
        second_look.note(topic, SimpleNamespace(value=as_bytes(message), timestamp=NOW_MS, partition=0))
    return second_look


def objection(second_look, trigger="stalled", issued_ms=NOW_MS):
    times = {"time": format_time(NOW_MS - HOUR_MS), "expires": format_time(NOW_MS + HOUR_MS)}
    nudge = Intervention.model_validate(intervention("i1", trigger=trigger, **times))
    return second_look.objection(nudge, issued_ms, NOW_MS)


@pytest.mark.parametrize(
    ("trigger", "news", "expected"),
    [
        ("stalled", [], None),
        ("stalled", [update(0, consent={"email": False}), update(0, applicant_id="u2", consent=NO)], None),
        ("stalled", [update(-2, consent=YES), update(-3, consent=NO)], None),
        ("stalled", [update(-2, consent=NO), update(-3, consent=YES)], "opted out"),
        ("stalled", [update(-2, consent=NO), update(-2, consent=YES)], "opted out"),
        ("stalled", [update(9, consent=YES), update(0, consent=NO)], "opted out"),
        ("stalled", [update(-4, consent=YES), update(-3, erase=True)], "erased"),
        ("stalled", [update(-2, consent=YES), update(-3, erase=True)], None),
        ("stalled", [SUBMITTED], "submitted"),
        ("stalled", [("applications", event(application_id="a2"))], None),
        ("stalled", [outcome("abandoned")], "abandoned"),
        ("stalled", [("applications", b"{"), ("control", b"\xff"), ("outcomes", {"mark": "open"})], None),
        ("stalled", [PAUSED, ("control", {"command": "rollback"})], "paused"),
        ("undrawn", [SUBMITTED, outcome("approved")], None),
        ("undrawn", [SUBMITTED, outcome("drawn"), outcome("approved")], "drawn"),
        ("review", [SUBMITTED, PAUSED, update(0, consent=NO)], None),
        ("review", [update(0, erase=True)], "erased"),
    ],
)
def test_what_stops_a_delivery(trigger, news, expected):
    assert objection(looking_at(*news), trigger) == expected


def test_what_is_too_old_to_check_is_not_sent():
    assert objection(looking_at(), issued_ms=NOW_MS - 6 * DAY_MS) == "expired"


def test_facts_are_forgotten_but_a_pause_is_not():
    second_look, paused = looking_at(SUBMITTED), looking_at(PAUSED)
    second_look.forget(NOW_MS)
    assert objection(second_look) == "submitted"
    for each in (second_look, paused):
        each.forget(NOW_MS + 1)
    assert (objection(second_look), objection(paused)) == (None, "paused")
