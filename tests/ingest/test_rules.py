import base64
import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from lendstream.errors import UserError
from lendstream.events.topics import ACTIVITY, APPLICANTS, APPLICATIONS, DEAD_LETTERS, OUTCOMES
from lendstream.services.ingest import merge
from lendstream.times import DAY_MS, MINUTE_MS
from tests.ingest.rig import EXAMPLES, MAPPING, START, Ingest, change

VISITS = MAPPING.replace("PREFIX", "")
LOANS = (EXAMPLES / "debezium.toml").read_text().replace("bank.public.", "")
ACTIONS = """
tables.t.topic = "t"
tables.t.derive.double = "2 * CAST(n AS DOUBLE)"
[activity]
table = "t"
applicant_id = "who"
time = "at"
action = { value = "a" }
attributes = { double = "number", amount = "number" }
"""


def click(minute, cookie="c", **more):
    return {"cookie": cookie, "at": START + minute * MINUTE_MS, "name": "form"} | more


def login(minute, user="u", cookie="c"):
    return {"cookie": cookie, "user": user, "at": START + minute * MINUTE_MS}


def loan(op, minute, **fields):
    row = {"id": 1, "customer": "u", "customer_id": "u", "applied_at": (START + 5 * MINUTE_MS) * 1000, "status": "new"}
    return change(op, START + minute * MINUTE_MS, **row | fields)


def test_each_message_that_does_not_fit_is_a_dead_letter_and_the_others_pass():
    good = {"who": "u", "at": START, "n": 2}
    wrong = {
        "JSON is malformed": b"{oops",
        "expected an object": b"[1]",
        "--schema-registry": b"\0\0\0\0\1x",
        "column \"amount\": expected a plain number, such as 1200.5, found 'lots'": good | {"amount": "lots"},
        "found 'few'": good | {"amount": "few"},
        "expected a value for applicant_id": good | {"who": "NA"},
        "found 'soon'": good | {"at": "soon"},
        "set `date_order`": good | {"at": "01/02/2024 10:00Z"},
        "tables.t.derive.double": good | {"n": "two"},
        "none of the columns": {"other": 1},
    }
    ingest = Ingest(ACTIONS).send("t", good, *wrong.values(), None, good | {"at": "13/02/2024 10:00Z", "n": 3}).run()
    assert ingest.rows(ACTIVITY, "attributes") == [({"double": 4.0},), ({"double": 6.0},)]
    assert ingest.rows(DEAD_LETTERS, "topic", "offset") == [("t", offset) for offset in range(1, 11)]
    for cause, error in zip(wrong, ingest.errors, strict=True):
        assert cause in error
    assert ingest.outputs[DEAD_LETTERS][3]["applicant_id"] == "u"


def _objects(values):
    names = ["who", "at", "n", "amount", "op", "source", "after", "ts_ms", "schema", "payload", "fields", "__op"]
    return st.dictionaries(st.sampled_from(names), values, max_size=4)


_values = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=5) | st.just(START),
    lambda inner: st.lists(inner, max_size=2) | _objects(inner),
    max_leaves=6,
)


@settings(max_examples=15)
@given(st.lists(_objects(_values), min_size=10, max_size=10))
def test_no_message_stops_the_step_or_spoils_another(messages):
    ingest = Ingest(ACTIONS).send("t", *messages, {"who": "sound", "at": START}).run()
    assert ("sound",) in ingest.rows(ACTIVITY, "applicant_id")


def test_a_formula_over_other_rows_is_refused_at_the_start():
    with pytest.raises(UserError, match="reads other rows"):
        Ingest(ACTIONS.replace("2 * CAST(n AS DOUBLE)", "MAX(n)"))


def test_a_day_is_dated_on_arrival_or_at_its_end():
    mapping = 'time_zone = "UTC"' + ACTIONS
    ingest = Ingest(mapping).send("t", {"who": "u", "at": "2024-01-01"}, {"who": "u", "at": "2024-01-01T00:00:00Z"})
    assert ingest.run().rows(ACTIVITY, "time") == [(1704067200000 + DAY_MS - 1,), (1704067200000,)]


def test_a_refusal_is_not_lost_to_a_wrong_time():
    mapping = 'tables.t.topic = "t"\n[applicants]\ntable = "t"\napplicant_id = "who"\ntime = "at"\n'
    ingest = Ingest(mapping + 'consent = { sms = "sms", email = "email" }')
    ingest.send("t", {"who": "u", "at": "soon", "sms": True, "email": False}).run()
    assert ingest.rows(APPLICANTS, "consent") == [({"email": False},)]
    assert len(ingest.errors) == 1


PREFERENCES = """
tables.t.topic = "t"
[applicants]
table = "t"
event_id = "id"
applicant_id = "who"
time = "at"
time_zone = "zone"
erase = "forget"
consent = { sms = "sms", email = "email" }
"""


@pytest.mark.parametrize("wrong", [{"zone": "CEST"}, {"forget": "later"}, {"id": None}])
def test_a_refusal_is_not_lost_to_another_cell(wrong):
    ingest = Ingest(PREFERENCES).send("t", {"id": "e", "who": "u", "at": START, "email": False} | wrong).run()
    assert ingest.rows(APPLICANTS, "consent") == [({"email": False},)]
    assert len(ingest.errors) == 1


def test_an_erasure_is_not_lost_to_another_cell():
    message = {"id": "e", "who": "u", "at": START, "zone": "CEST", "email": "maybe", "forget": True}
    assert (True,) in Ingest(PREFERENCES).send("t", message).run().rows(APPLICANTS, "erase")


@pytest.mark.parametrize("sent", ["unsubscribed", 2, ["no"], {"status": "off"}])
def test_a_consent_that_cannot_be_read_is_a_refusal_and_a_dead_letter(sent):
    ingest = Ingest(PREFERENCES).send("t", {"id": "e", "who": "u", "at": START, "email": sent, "sms": True}).run()
    assert ingest.rows(APPLICANTS, "applicant_id", "consent") == [("u", {"email": False})]
    (error,) = ingest.errors
    assert 'column "email"' in error


@pytest.mark.parametrize("source", ['{ column = "email", values = { on = "true" } }', '"agreed"'])
def test_so_is_one_that_a_translation_or_a_formula_fails_on(source):
    mapping = 'tables.t.derive.agreed = "CAST(email AS INT) > 0"' + PREFERENCES.replace('"email"', source)
    ingest = Ingest(mapping).send("t", {"id": "e", "who": "u", "at": START, "email": "unsubscribed"}).run()
    assert ingest.rows(APPLICANTS, "consent") == [({"email": False},)]
    assert len(ingest.errors) == 1


def test_a_second_refusal_in_a_change_record_that_does_not_fit_is_no_repeat():
    ingest = Ingest(PREFERENCES)
    for minute, (email, zone) in enumerate([(False, "CEST"), (True, "UTC"), (False, "CEST")]):
        row = {"id": "e", "who": "u", "at": START, "email": email, "zone": zone}
        ingest.send("t", change("u", START + minute * MINUTE_MS, **row)).run()
    assert [consent["email"] for (consent,) in ingest.rows(APPLICANTS, "consent")] == [False, True, False]


def test_a_login_moves_the_visitors_clicks_and_the_application_ends_their_journey():
    ingest = Ingest(VISITS).send("clicks", click(0), click(1), click(3), click(6))
    ingest.send("logins", login(2)).send("loans", loan("c", 5)).run()
    journey = f"visit:visitor:c:{START}"
    assert ingest.rows(ACTIVITY, "applicant_id", "application_id") == [
        *[("visitor:c", journey)] * 2,
        *[("u", journey)] * 3,
        ("u", None),
    ]
    assert ingest.rows(OUTCOMES, "applicant_id", "application_id", "outcome") == [
        ("visitor:c", journey, "identified"),
        ("u", journey, "submitted"),
    ]


def test_clicks_that_an_application_was_scored_without_stay_with_the_visitor():
    ingest = (
        Ingest(VISITS).send("clicks", click(0), click(6)).send("loans", loan("c", 5)).send("logins", login(7)).run()
    )
    assert [time for who, time in ingest.rows(ACTIVITY, "applicant_id", "time") if who == "u"] == [click(6)["at"]]


def test_a_long_backlog_pauses_and_is_still_merged_in_order(monkeypatch):
    monkeypatch.setattr(merge, "MOST_WAITING", 2)
    ingest = Ingest(VISITS).send("clicks", *map(click, range(10, 14)))
    ingest.send("logins", *(login(minute, cookie=f"other{minute}") for minute in range(8)), login(9))
    for _ in range(12):
        ingest.step(0, lambda: 2)
    assert ingest.rows(ACTIVITY, "applicant_id") == [("u",)] * 4
    assert ingest.send("logins", login(20, cookie="x")).send("loans", loan("c", 21)).run().outputs[APPLICATIONS]


def test_an_erasure_reaches_the_state_and_the_persons_visitors():
    ingest = Ingest(VISITS).send("clicks", click(0, "cookie")).send("logins", login(1, "someone", "cookie"))
    ingest.send("loans", loan("c", 5, customer="someone")).run()
    ingest.send(APPLICANTS, {"event_id": "e", "applicant_id": "someone", "time": ingest.now, "erase": True}).run()
    assert ingest.rows(APPLICANTS, "applicant_id", "erase") == [("visitor:cookie", True)]
    held = b"".join(key + value for key, value in ingest.stores[0].items())
    assert b"someone" not in held
    assert b"cookie" not in held


def test_a_visitor_who_never_logs_in_is_forgotten():
    ingest = Ingest(VISITS).send("clicks", click(-40 * 24 * 60, "stranger"), click(0)).run()
    assert b"stranger" not in b"".join(key + value for key, value in ingest.stores[0].items())


def test_a_change_gives_an_event_only_if_what_is_mapped_has_changed():
    changes = [
        loan("r", 5, amount=100),
        loan("u", 6, amount=100, note="called"),
        loan("u", 7, amount=200),
        loan("u", 8, amount=100, status="offered"),
        loan("u", 9, amount=100, status="offered", note="again"),
        loan("u", 10, amount=100, status="declined"),
        loan("u", 11, amount=100, status="offered"),
        change("d", START + 12 * MINUTE_MS, id=1),
        None,
    ]
    ingest = Ingest(LOANS).send("loans", *changes).run()

    def by_minute(topic, field):
        return [((time - START) // MINUTE_MS, value) for time, value in ingest.rows(topic, "time", field)]

    assert by_minute(APPLICATIONS, "attributes") == [(5, {"amount": 100}), (7, {"amount": 200}), (8, {"amount": 100})]
    assert by_minute(OUTCOMES, "outcome") == [(8, "approved"), (10, "rejected"), (11, "approved")]
    assert len({event["event_id"] for event in ingest.events}) == 6
    assert ingest.errors == []


def test_a_deletion_reaches_only_a_section_that_asks_for_it():
    section = '[applicants]\ntable = "loans"\nwhere = { __op = "d" }\napplicant_id = "customer_id"\ntime = "__ts_ms"\n'
    ingest = Ingest(LOANS + section + 'erase = { value = "true" }').send("loans", loan("c", 5), loan("d", 6)).run()
    assert ingest.rows(APPLICANTS, "applicant_id", "time", "erase") == [("u", START + 6 * MINUTE_MS, True)]
    assert len(ingest.outputs[APPLICATIONS]) == 1


@pytest.mark.parametrize(("zone", "time_ms"), [("UTC", 1704103200123), ("Europe/Prague", 1704099600123)])
def test_connects_schema_says_how_decimals_and_times_are_meant(zone, time_ms):
    fields = [
        {"field": "amount", "name": "org.apache.kafka.connect.data.Decimal", "parameters": {"scale": "2"}},
        {"field": "income", "name": "io.debezium.data.VariableScaleDecimal"},
        {"field": "purpose", "name": "io.debezium.time.Date"},
        {"field": "applied_at", "name": "io.debezium.time.MicroTimestamp"},
    ]
    amount, income = (base64.b64encode(value.to_bytes(3, signed=True)).decode() for value in (-120050, 15))
    payload = loan("c", 0, amount=amount, income={"scale": -3, "value": income}, purpose=1, applied_at=1704103200123456)
    message = {"schema": {"fields": [{"field": "after", "fields": fields}]}, "payload": payload}
    ingest = Ingest(f'time_zone = "{zone}"\n' + LOANS).send("loans", message).run()
    attributes = {"amount": -1200.5, "income": 15000, "purpose": "1970-01-02"}
    assert ingest.rows(APPLICATIONS, "time", "attributes") == [(time_ms, attributes)]


def test_an_outcome_of_an_unknown_application_is_not_given_to_a_stranger():
    mapping = LOANS.replace('applicant_id = "customer_id"\noutcome', "outcome").replace(
        "[[applications]]\n", '[[applications]]\nwhere = { status = "new" }\n'
    )
    ingest = Ingest(mapping).send("loans", message := loan("u", 9, status="running")).run()
    assert ingest.outputs[OUTCOMES] == []
    assert json.loads(base64.b64decode(ingest.outputs[DEAD_LETTERS][0]["original"])) == message
