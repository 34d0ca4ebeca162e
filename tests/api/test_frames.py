"""A frame's scores against the engine's, and the frames that are refused."""

import json
import random
from datetime import UTC, datetime

import pandas as pd
import polars as pl
import pytest
from polars.testing import assert_frame_equal

import lendstream as ls
from lendstream.engine.policy.assessment import Assessor, Case
from lendstream.models.frames import table_column
from lendstream.models.input_checks import RENAMED

SCORES = ["p_approve", "p_draw", "p_default", "points"]


@pytest.fixture(scope="module")
def model(bundle):
    return ls.Bundle.load(str(bundle))


@pytest.fixture(scope="module")
def whole(history):
    return ls.training_table(str(history))


def codes_of(reasons):
    return [[reason["code"] for reason in row] for row in reasons]


def test_a_training_table_scores_as_a_replay_does(history, model, whole):
    policy = {"policy": {"cutoffs": {"approve_below": 0.1, "decline_from": 0.2}}}
    replayed = ls.replay(history, model, policy).table()
    expected = whole.select("application_id").join(replayed, on="application_id", maintain_order="left")
    scores, decided = model.score(whole, reasons=True), ls.assess(whole, model, policy)
    assert_frame_equal(scores.select(SCORES), expected.select(SCORES), check_exact=True)
    assert scores["input_issues"].to_list() == list(map(json.loads, expected["input_issues"]))
    assert codes_of(scores["reasons"].to_list()) == codes_of(map(json.loads, expected["reasons"]))
    assert_frame_equal(decided.select("decision", "rule", *SCORES), expected.select("decision", "rule", *SCORES))


def test_dirty_pandas_rows_get_the_workers_scores_issues_and_reasons(model, whole):
    chance, rows = random.Random(0), whole.head(300).to_dicts()
    fields = list(model.profile.fields)
    for row in rows[1:]:
        for name in chance.sample(fields, chance.choice([1, 1, 2, len(fields)])):
            row[name] = chance.choice([None, None, f" {row[name]} ".upper(), "1,200", -5, 1e9, True, "", "N/A", 1])
    frame = pd.DataFrame(rows, dtype=object, index=range(900, 0, -3)).rename(columns=str.upper)
    cases = [Case({name: row[name] for name in fields}, {name: row[name] for name in model.features}) for row in rows]
    expected, scores = Assessor(model, ls.Config()).assess(cases), model.score(frame, reasons=True)
    assert scores.index.equals(frame.index)
    assert scores["p_default"].to_list() == [each.p_default for each in expected]
    assert scores["input_issues"].to_list() == [each.input_issues for each in expected]
    assert codes_of(scores["reasons"]) == codes_of(each.reasons for each in expected)
    assert 0 < sum(map(bool, scores["input_issues"])) < len(rows)


def test_a_renamed_field_that_the_model_does_not_read_is_an_issue(model, whole):
    name = next(name for name in model.profile.fields if "_" in name and name not in model.model_fields)
    scores = model.score(whole.drop_nulls(name).head(1).rename({name: name.replace("_", " ")}))
    assert scores["input_issues"].to_list() == [[{"field": name, "problem": RENAMED}]]


def test_pandas_and_polars_give_the_same_scores(model, whole):
    frame = whole.to_pandas().astype({"purpose": "category"})
    assert model.score(frame)["p_default"].to_list() == model.score(whole)["p_default"].to_list()


def test_an_empty_frame_gets_an_empty_answer(model, whole):
    assert model.score(whole.clear(), reasons=True).schema == model.score(whole.head(1), reasons=True).schema


def test_a_frame_with_the_wrong_columns_is_refused(model, whole):
    field = model.model_fields[0]
    with pytest.raises(ls.UserError, match=f"lacks .*'{field}' \\(it has 'number:{field}'\\)"):
        model.score(whole.rename({field: f"number:{field}"}))
    with pytest.raises(ls.UserError, match="two columns named"):
        model.score(whole.with_columns(pl.col(field).alias(field.upper())))
    with pytest.raises(ls.UserError, match="holds lists"):
        model.score(whole.with_columns(pl.concat_list(field)))
    with pytest.raises(ls.UserError, match="holds durations"):
        model.score(whole.with_columns(pl.duration(days=1).alias(field)))
    with pytest.raises(ls.UserError, match="expected a Polars or pandas DataFrame, found list"):
        model.score(whole.to_dicts())


def test_a_percentage_is_not_taken_for_a_probability(model, whole):
    policy = {"bands": [{"when": "P_Default < 5", "decision": "approve"}]}
    with pytest.raises(ls.UserError, match=r"For 5%, write 0\.05"):
        ls.assess(whole, model, {"policy": policy})


def test_a_misspelt_value_in_a_knockout_is_refused(model, whole):
    policy = {"knockouts": {"k": {"attribute": "Employment", "one_of": ["retired", "part time"]}}}
    with pytest.raises(ls.UserError, match=r"never 'part time' .* Did you mean 'part_time'"):
        ls.assess(whole, model, {"policy": policy})


def test_rows_of_a_scanned_history_are_refused(model):
    with pytest.raises(ls.UserError, match="found a field named 'number:"):
        model.credit.score([{f"number:{name}": 1 for name in model.model_fields}], [{}])


def test_a_name_that_is_taken_gets_a_prefix():
    features = {"Income": None, "mob6": None}
    assert [table_column("field", name, features) for name in ("income", "Time", "age")] == [
        "field:income",
        "field:Time",
        "age",
    ]
    assert [table_column("feature", name, features) for name in features] == ["Income", "feature:mob6"]


def test_the_command_writes_the_training_table(lendstream, history, whole, tmp_path):
    lendstream("features", history, "--training-table", "--out", tmp_path / "table.parquet")
    assert_frame_equal(pl.read_parquet(tmp_path / "table.parquet"), whole)


def test_a_bundle_is_never_evaluated_on_its_training_history(history, model):
    with pytest.raises(ls.UserError, match="would flatter it"):
        ls.evaluate(model, history, since=datetime(2025, 1, 1, tzinfo=UTC))
    with pytest.raises(ls.UserError, match="train with `until`"):
        ls.evaluate(model, history)
