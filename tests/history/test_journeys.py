import pytest

from lendstream.config.labels import LabelSettings
from lendstream.history.journeys import journey_steps
from tests.support.histories import event


def actions(*days, application="a"):
    return [event(day, action=f"day {day}", application_id=application) for day in days]


def steps(history, *columns):
    return journey_steps(history, LabelSettings()).select(columns).collect().rows()


def test_a_journey_is_the_activity_before_submission(history_of):
    tied = [event(3, action=name, application_id="a", event_id=name) for name in ("z", "b")]
    history = history_of(
        activity=[*actions(4, 2, 1), *tied, event(0, action="no journey")],
        applications=[event(9, application_id="a"), event(3, application_id="a", event_id="m")],
    )
    assert steps(history, "step", "action", "dropped") == [(1, "day 1", False), (2, "day 2", False), (3, "b", False)]


@pytest.mark.parametrize(
    ("until_day", "abandoned", "submitted", "dropped"),
    [(6.9, False, False, None), (7, False, False, True), (1, True, False, True), (60, True, True, False)],
)
def test_how_a_journey_ends(history_of, until_day, abandoned, submitted, dropped):
    history = history_of(
        until_day,
        activity=actions(0),
        outcomes=[event(1, application_id="a", outcome="abandoned")] * abandoned,
        applications=[event(50, application_id="a")] * submitted,
    )
    assert steps(history, "dropped") == [(dropped,)]


def test_a_journey_resumes_until_it_is_forgotten(history_of):
    history = history_of(activity=[*actions(0, 90, 181, 182), *actions(1, application="b")])
    assert steps(history, "journey", "step") == [(0, 1), (0, 2), (1, 1), (1, 2), (2, 1)]


@pytest.mark.parametrize(
    ("fields", "contacted", "held_out"),
    [
        ({"day": 1, "status": "send"}, True, False),
        ({"day": 1, "status": "holdout"}, False, True),
        ({"day": 1, "status": "suppressed"}, False, False),
        ({"day": 1, "status": "send", "replayed": True}, False, False),
        ({"day": 3, "status": "send", "trigger": "undrawn"}, False, False),
    ],
)
def test_only_real_contacts_before_submission_count(history_of, fields, contacted, held_out):
    intervention = event(application_id="a", **fields)
    history = history_of(activity=actions(0), applications=[event(2, application_id="a")], interventions=[intervention])
    first_contact = intervention["time"] if contacted else None
    assert steps(history, "contacted", "held_out", "contacted_at") == [(contacted, held_out, first_contact)]
