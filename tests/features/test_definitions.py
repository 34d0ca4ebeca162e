"""What a feature definition may say, and what its author is told when it is wrong."""

import pytest

from lendstream.config import load_config
from lendstream.config.credit import CreditSettings
from lendstream.errors import UserError
from lendstream.features.naming import describe
from lendstream.features.offline.feature_table import feature_table
from lendstream.features.withholding import PROTECTED, cause_for_feature
from lendstream.times import DAY_MS
from tests.features.cases import START_MS, as_history, parse

COUNT = 'aggregate = "count"\nwindow = "1d"\n'


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('[features.a]\naggregate = "sum"\nwindow = "1d"', "features.a: `sum` needs a `field`"),
        (f'[features.a]\n{COUNT}field = "amount"', "features.a: `count` takes no `field`"),
        ('[features.a]\naggregate = "avg"\nwindow = "1d"', r"features.a.aggregate: .*'mean'.*found 'avg'$"),
        ('[features.a]\naggregate = "count"\nwindow = "1w"', "features.a.window: expected a whole number"),
        ('[features.a]\naggregate = "count"\nwindow = "0s"', "holds no event"),
        (f"[features.a]\n{COUNT}where = {{ action = [] }}", "features.a.where.action: an empty list"),
        (f"[features.a]\n{COUNT}where = {{ amount = [[3]] }}", "features.a.where.amount: expected a text"),
        (f"[features.a]\n{COUNT}where = {{ amount = {{ over = 3 }} }}", "features.a.where.amount.over"),
        (f"[features.a]\n{COUNT}where = {{ amount = {{}} }}", "a comparison needs `above`"),
        (f"[features.a]\n{COUNT}where = {{ amount = {{ above = 3, at_most = 3 }} }}", "no number passes"),
        (f'[features.a]\n{COUNT}half_life = "1d"', "`count` takes no `half_life`"),
        ('[features.a]\naggregate = "decayed_sum"\nfield = "x"\nwindow = "1d"', "needs a `half_life`"),
        (f'[features.a]\n{COUNT}by = "action"', "`by` is applicant_id or an attribute"),
        ('[features.a]\nratio = ["b", "c"]', "'a' uses 'b', which is not defined"),
        ('[features.a]\nratio = ["b", "b"]\n[features.b]\nratio = ["a", "a"]', "cycle (a -> b -> a|b -> a -> b)"),
        ('[features.a]\nratio = ["a", "a"]', "cycle a -> a"),
        ('[features.a]\nexpression = "1 +"', "features.a.expression: not valid SQL"),
        ('[features.a]\nexpression = "NOW()"', "features.a.expression: NOW changes from run to run"),
        ('[features.a]\nexpression = "A + 1"', "cycle a -> a"),
        (f"[features.application_id]\n{COUNT}", "reserved"),
        (f'[features."^.*$"]\n{COUNT}', "starts with a letter"),
    ],
)
def test_a_bad_definition_is_explained(tmp_path, text, message):
    (tmp_path / "config.toml").write_text(text)
    with pytest.raises(UserError, match=message):
        load_config(tmp_path / "config.toml")


@pytest.mark.parametrize(
    ("slots", "message"),
    [
        ({"aggregate": "sum", "field": "amuont"}, "no event on activity .* 'amuont'. Did you mean 'amount'"),
        ({"aggregate": "sum", "field": "shop"}, "needs numbers, but 'shop' holds only texts"),
        ({"aggregate": "count", "where": {"amount": "five"}}, "can never match: 'amount' holds numbers, found 'five'"),
        ({"aggregate": "count", "where": {"shop": 5}}, "can never match: 'shop' holds texts, found 5"),
        ({"aggregate": "count", "where": {"shop": " "}}, "can never match: ' ' stands for no value"),
        ({"aggregate": "count", "where": {"shop": {"above": 1}}}, "compares 'shop' with a number"),
        ({"aggregate": "count", "by": "shop"}, "no event on applications .* 'shop'"),
    ],
)
def test_a_feature_that_the_history_cannot_fill_is_refused(tmp_path, slots, message):
    common = {"applicant_id": "u", "time": START_MS, "application_id": "a"}
    activity = common | {"event_id": "1", "action": "buy", "attributes": {"amount": 5, "shop": "x"}}
    history = as_history(tmp_path, [("activity", activity), ("applications", common | {"event_id": "2"})])
    with pytest.raises(UserError, match=f"features.mine: .*{message}"):
        feature_table(history, parse({"mine": slots | {"window": "1d"}}))


@pytest.mark.parametrize(
    ("sql", "message"),
    [
        ("amuont / 2", "nothing is named 'amuont'. Did you mean 'amount'"),
        ("shop / 2", "the types do not fit"),
        ("shop", "expected a number"),
        ("AVG(amount)", "it reads other rows"),
    ],
)
def test_an_expression_that_cannot_work_is_refused(tmp_path, sql, message):
    sent = {"applicant_id": "u", "time": START_MS, "application_id": "a", "event_id": "1"}
    history = as_history(tmp_path, [("applications", sent | {"attributes": {"amount": 5, "shop": "x"}})])
    with pytest.raises(UserError, match=f"features.mine: {message}"):
        feature_table(history, parse({"mine": {"expression": sql}}))


def test_an_expression_is_withheld_with_a_protected_field_at_any_depth():
    features = parse({"a": {"expression": "income / Age"}, "b": {"expression": "a * 2"}, "c": {"expression": "income"}})
    assert [cause_for_feature(name, features, CreditSettings()) for name in features] == [PROTECTED, PROTECTED, None]


def test_a_feature_is_accepted_in_another_spelling_than_the_history_has(tmp_path):
    common = {"applicant_id": "u", "time": START_MS, "application_id": "a", "event_id": "1"}
    activity = common | {"time": START_MS - 1, "action": "Buy", "attributes": {"Amount": "5", "term": 36}}
    history = as_history(tmp_path, [("activity", activity), ("applications", common)])
    where = {"action": "buy", "amount": 5, "TERM": "36"}
    features = parse({"mine": {"aggregate": "sum", "field": "amount", "where": where, "window": "1d"}})
    assert feature_table(history, features)["mine"].to_list() == [5]


def test_a_comparison_a_decayed_sum_and_a_trend_by_hand(tmp_path):
    pairs = [("applications", {"applicant_id": "u", "time": START_MS, "application_id": "a", "event_id": "a"})]
    for days, amount in [(3, 80), (2, 100), (1, "120")]:
        event = {"event_id": f"e{days}", "time": START_MS - days * DAY_MS, "attributes": {"amount": amount}}
        pairs.append(("activity", event | {"applicant_id": "u", "action": "buy"}))
    features = parse(
        {
            "large": {"aggregate": "count", "where": {"amount": {"above": 100}}, "window": "7d"},
            "recent": {"aggregate": "decayed_sum", "field": "amount", "half_life": "1d", "window": "7d"},
            "rise": {"aggregate": "trend", "field": "amount", "window": "7d"},
        }
    )
    found = feature_table(as_history(tmp_path, pairs), features).select(list(features))
    assert found.to_dicts() == [{"large": 1, "recent": 80 / 8 + 100 / 4 + 120 / 2, "rise": pytest.approx(20)}]
    assert describe("large", features) == "number of actions with amount above 100 in the last 7 days"


def test_features_are_described_in_plain_words():
    by_device = {"by": "device_id", "on": "applications"}
    features = parse(
        {
            "spend": {"aggregate": "sum", "field": "amount", "where": {"action": "purchase"}, "window": "7d"},
            "ring": {"aggregate": "distinct", "field": "applicant_id", "window": "1d"} | by_device,
            "late": {"aggregate": "since_last", "on": "outcomes", "where": {"period": [1, 2, 3]}, "window": "90m"},
            "verbs": {"aggregate": "distinct", "field": "action", "window": "1h"},
            "share": {"ratio": ["verbs", "spend"]},
        }
    )
    assert [describe(name, features) for name in features] == [
        "total amount of purchase actions in the last 7 days",
        "number of different applicants among applications with the same device in the last day",
        "time since the latest outcome with period 1, 2 or 3 in the last 90 minutes",
        "number of different actions in the last hour",
        "number of different actions in the last hour, divided by total amount of purchase actions in the last 7 days",
    ]
