from types import SimpleNamespace

import pytest

from lendstream.engine.deployment import BundleRef, Deployment, Pause, encode_deployment
from lendstream.events import Intervention
from lendstream.services.dispatcher.suppression import SuppressionCheck
from lendstream.times import DAY_MS, HOUR_MS, format_time
from tests.support.kafka import as_bytes
from tests.support.messages import event, intervention

NOW_MS = 1_800_000_000_000


def update(hours, **fields):
    return "applicants", event(time=NOW_MS + hours * HOUR_MS, **fields)


def outcome(name):
    return "outcomes", event(application_id="a1", outcome=name)


def deployed(number, *pauses):
    """Each pause is from and until so many milliseconds after the intervention was issued."""
    pauses = tuple(Pause(NOW_MS + start, end and NOW_MS + end) for start, end in pauses)
    return "control", encode_deployment(
        Deployment(number=number, champion=BundleRef("", ""), settings="", pauses=pauses)
    )


SUBMITTED = "applications", event(application_id="a1")
PAUSED = "control", {"command": "pause", "paused": True}
NO, YES = {"sms": False}, {"sms": True}


def knowing(*records):
    check = SuppressionCheck()
    for topic, message in records:
        check.note(topic, SimpleNamespace(value=as_bytes(message), timestamp=NOW_MS, partition=0, headers=()))
    return check


def objection(check, trigger="stalled", issued_ms=NOW_MS):
    times = {"time": format_time(NOW_MS - HOUR_MS), "expires": format_time(NOW_MS + HOUR_MS)}
    nudge = Intervention.model_validate(intervention("i1", trigger=trigger, **times))
    return check.objection(nudge, issued_ms, NOW_MS)


@pytest.mark.parametrize(
    ("trigger", "records", "expected"),
    [
        ("stalled", [], None),
        ("stalled", [update(0, consent={"email": False}), update(0, applicant_id="u2", consent=NO)], None),
        ("stalled", [update(-2, consent=YES), update(-3, consent=NO)], "opted out"),
        ("stalled", [update(-2, consent=YES), update(-3, consent=NO), update(-2, consent=YES)], "opted out"),
        ("stalled", [update(-2, consent=NO), update(-1, consent=YES)], None),
        ("stalled", [("applicants", event(time=NOW_MS // 1000, consent=NO))], "opted out"),
        ("stalled", [update(9, consent=NO)], "opted out"),
        ("stalled", [update(-2, consent=NO), update(-3, consent=YES)], "opted out"),
        ("stalled", [update(-2, consent=NO), update(-2, consent=YES)], "opted out"),
        ("stalled", [update(9, consent=YES), update(0, consent=NO)], "opted out"),
        ("stalled", [update(-4, consent=YES), update(-3, erase=True)], "erased"),
        ("stalled", [update(-2, consent=YES), update(-3, erase=True)], "erased"),
        ("stalled", [SUBMITTED], "submitted"),
        ("stalled", [("applications", event(application_id="a2"))], None),
        ("stalled", [outcome("abandoned")], "abandoned"),
        ("stalled", [("applications", b"{"), ("control", b"\xff"), ("outcomes", {"mark": "open"})], None),
        ("stalled", [PAUSED, ("control", {"command": "rollback"})], "paused"),
        ("stalled", [deployed(1, (-1, None))], "paused"),
        ("stalled", [deployed(2, (-2, -1)), deployed(1, (-2, None))], None),
        ("stalled", [deployed(2, (1, 2))], "paused"),
        ("stalled", [PAUSED, deployed(1)], None),
        ("undrawn", [SUBMITTED, outcome("approved")], None),
        ("undrawn", [SUBMITTED, outcome("drawn"), outcome("approved")], "drawn"),
        ("review", [SUBMITTED, PAUSED, update(0, consent=NO)], None),
        ("review", [update(0, erase=True)], "erased"),
    ],
)
def test_what_stops_a_delivery(trigger, records, expected):
    assert objection(knowing(*records), trigger) == expected


def test_what_is_too_old_to_check_is_not_sent():
    assert objection(knowing(), issued_ms=NOW_MS - 6 * DAY_MS) == "expired"


def test_facts_are_forgotten_but_a_pause_is_not():
    check, paused = knowing(SUBMITTED), knowing(PAUSED)
    check.forget(NOW_MS)
    assert objection(check) == "submitted"
    for each in (check, paused):
        each.forget(NOW_MS + 1)
    assert (objection(check), objection(paused)) == (None, "paused")
