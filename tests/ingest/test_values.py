"""Ids and values that are not what they seem: what ingest and an import make of each."""

import base64
import json

import pytest

from lendstream.errors import UserError
from lendstream.events.topics import APPLICATIONS, OUTCOMES
from lendstream.events.values import UnreadableError, as_number
from lendstream.history.mapping.pipeline import import_history
from lendstream.history.reader import History
from tests.ingest.rig import START, Ingest, change

LOANS = """
[tables.t]
topic = "t"
file = "t.jsonl"
derive.ratio = "CAST(debt AS DOUBLE) / 2"
derive.city = "UPPER(address)"

[applications]
table = "t"
application_id = "id"
applicant_id = "who"
visitor_id = "cookie"
time = "at"
attributes = { amount = "number", ratio = "number", owner = "flag", purpose = "text", city = "text" }

[outcomes]
table = "t"
application_id = "id"
outcome = { column = "status", values = { yes = "approved" } }
"""
TOAST = "__debezium_unavailable_value"


def loan(**fields):
    return {"id": "a", "who": "u", "at": START} | fields


def ingested(*messages, mapping=LOANS):
    return Ingest(mapping).send("t", *messages).run()


@pytest.fixture
def imported(tmp_path):
    def run(*messages, mapping=LOANS):
        empty = dict.fromkeys(("cookie", "debt", "address", "amount", "owner", "purpose", "status"))
        (tmp_path / "t.jsonl").write_text("".join(json.dumps(empty | message) + "\n" for message in messages))
        import_history(Ingest(mapping).mapping, tmp_path, tmp_path / "history")
        return History.open(tmp_path / "history").scan(APPLICATIONS).collect()

    return run


@pytest.mark.parametrize(
    "nobody",
    [{"who": "undefined"}, {"who": "null", "cookie": "c"}, {"who": " N/A "}, {"who": -1}, {"who": None}, {"who": ""}],
)
def test_an_application_that_has_lost_its_applicant_is_not_a_new_persons(nobody, imported):
    ingest = ingested(loan(**nobody, status="yes"), loan(id="b"))
    assert ingest.rows(APPLICATIONS, "application_id") == [("b",)]
    (error,) = ingest.errors
    assert error.startswith('column "who": expected an applicant\'s id')
    with pytest.raises(UserError, match='row 1, column "who": expected an applicant\'s id'):
        imported(loan(**nobody))


def test_a_mapping_may_say_which_applications_are_of_new_people(imported):
    mapping = LOANS.replace('"who"', '{ column = "who", missing = ["guest", ""] }')
    loans = loan(who="Guest"), loan(id="b", who=None), loan(id="c", who=None, cookie="k")
    assert sorted(ingested(*loans, mapping=mapping).rows(APPLICATIONS, "applicant_id")) == [
        ("a",),
        ("b",),
        ("visitor:k",),
    ]
    assert sorted(imported(*loans, mapping=mapping)["applicant_id"]) == ["a", "b", "visitor:k"]


@pytest.mark.parametrize(
    "unavailable",
    [
        {"purpose": TOAST},
        {"purpose": [TOAST]},
        {"purpose": base64.b64encode(TOAST.encode()).decode()},
        {"purpose": list(TOAST.encode())},
        {"address": TOAST},
        {"debt": TOAST},
    ],
)
def test_debeziums_placeholder_is_no_value_and_costs_no_outcome(unavailable, imported):
    changes = change("c", START, **loan(purpose="car")), change("u", START + 1, **loan(status="yes", **unavailable))
    ingest = ingested(*changes)
    assert ingest.rows(APPLICATIONS, "attributes") == [({"purpose": "car"},)]
    assert ingest.rows(OUTCOMES, "applicant_id", "outcome") == [("u", "approved")]
    (error,) = ingest.errors
    assert "REPLICA IDENTITY" in error
    with pytest.raises(UserError, match=r"row 2, .*REPLICA IDENTITY"):
        imported(*changes)


def test_debeziums_placeholder_is_known_in_avros_bytes():
    converted = Ingest(LOANS).plan.converters["t"][0].convert({0: change("u", START, **loan(purpose=TOAST.encode()))})
    assert converted.events == {}
    assert "REPLICA IDENTITY" in converted.problems[0]


@pytest.mark.parametrize("sent", ["6,000", "1,200.50", "1 000", "(12)", "$300", "inf", "1e999", "0x1", "1_0", "5-"])
def test_a_number_that_a_worker_cannot_read_is_passed_on_as_it_was_sent(sent, imported):
    with pytest.raises(UnreadableError):
        as_number(sent)
    ingest = ingested(loan(amount=sent, purpose="car"), loan(id="b", amount="+.5E1"))
    assert ingest.rows(APPLICATIONS, "attributes") == [({"amount": sent, "purpose": "car"},), ({"amount": 5},)]
    assert ingest.errors == []
    with pytest.raises(UserError, match='column "amount": expected a plain number'):
        imported(loan(amount=sent))


@pytest.mark.parametrize(("decimal", "amount"), [(".", 6000), (",", 6)])
def test_a_declared_decimal_mark_reads_the_others(decimal, amount, imported):
    mapping = f'decimal = "{decimal}"' + LOANS
    assert ingested(loan(amount="6,000"), mapping=mapping).rows(APPLICATIONS, "attributes") == [({"amount": amount},)]
    assert imported(loan(amount="6,000"), mapping=mapping)["number:amount"].to_list() == [amount]


@pytest.mark.parametrize(
    ("sent", "field"),
    [
        ({"amount": "1.200"}, "amount"),
        ({"amount": {"value": 3}}, "amount"),
        ({"amount": 2**60}, "amount"),
        ({"debt": "$300"}, "ratio"),
        ({"owner": "maybe"}, "owner"),
    ],
)
def test_what_the_mapping_cannot_read_a_worker_cannot_either(sent, field):
    ingest = ingested(loan(**sent), loan(id="b", debt=3), mapping='decimal = ","' + LOANS)
    unread, sound = (event["attributes"] for event in ingest.outputs[APPLICATIONS])
    assert list(unread) == [field]
    with pytest.raises(UnreadableError):
        as_number(unread[field])
    assert sound == {"ratio": 1.5}
    assert ingest.errors == []


def test_an_application_is_scored_although_its_status_is_unknown():
    ingest = ingested(loan(status="on hold"))
    assert ingest.rows(APPLICATIONS, "application_id") == [("a",)]
    (error,) = ingest.errors
    assert "expected a known outcome" in error


def test_a_live_table_that_joins_another_is_refused_at_the_start():
    with pytest.raises(ValueError, match="a live table cannot `join`"):
        Ingest(LOANS.replace("derive.city", 'join.bureau = "id"\nderive.city') + '[tables.bureau]\nfile = "b.csv"')
