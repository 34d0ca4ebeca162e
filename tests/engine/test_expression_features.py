"""Expression features in the engine: their values, their coverage, and the checks of the fields that they read."""

import pytest

from lendstream.events.topics import CREDIT_SCORES
from lendstream.models.bundle import Bundle
from lendstream.models.input_checks import FieldProfile, InputProfile
from tests.features.cases import parse
from tests.support.engines import NOW, Cluster

FEATURES = parse(
    {
        "clicks": {"aggregate": "count", "window": "1d"},
        "shared": {"aggregate": "count", "window": "1d", "on": "applications", "by": "device"},
        "burden": {"expression": "amount / income", "kinds": {"amount": "number", "income": "number"}},
        "hour": {"expression": "EXTRACT(HOUR FROM time)"},
        "busy": {"expression": "clicks + COALESCE(shared, 0)", "kinds": {"clicks": "number", "shared": "number"}},
        "alone": {"expression": "shared IS NULL", "kinds": {"shared": "number"}},
    }
)
BUNDLE = Bundle(
    "b",
    FEATURES,
    profile=InputProfile(fields={name: FieldProfile(kind="number", min=0) for name in ("amount", "income")}),
    missing={"applications": {"income": [-999]}},
)
CONFIG = {"policy": {"knockouts": {"heavy": {"feature": "burden", "above": 2}}}}


def scored(attributes, warm=True):
    cluster = Cluster(BUNDLE, CONFIG)
    if warm:
        cluster.warmed()
    cluster.send({"event_id": "e", "applicant_id": "u", "application_id": "a", "time": NOW, "attributes": attributes})
    (score,) = cluster.run().wait(60_000).outputs[CREDIT_SCORES]
    return score


def test_an_expression_reads_fields_in_any_spelling_and_the_time():
    score = scored({"Amount": "900", "income": 300})
    assert score["features"] == {"clicks": 0, "shared": None, "burden": 3, "hour": 8, "busy": 0, "alone": 1}
    assert score["decision"] == "decline"


def test_a_missing_code_is_no_value_to_an_expression():
    assert scored({"amount": 900, "income": -999})["features"]["burden"] is None


@pytest.mark.parametrize("income", ["1,200", -300])
def test_an_issue_in_a_field_that_an_expression_reads_refers(income):
    score = scored({"amount": 900, "income": income})
    assert score["decision"] == "refer"
    assert "burden is computed from income" in score["rule"]


def test_an_expression_is_incomplete_only_if_a_part_is():
    assert scored({"amount": 1, "income": 3}, warm=False)["incomplete_features"] == ["clicks", "busy"]
