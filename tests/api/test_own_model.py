"""Bundles made of a lender's own XGBoost, scikit-learn or ONNX model."""

import json
import pickle
import subprocess
import sys

import numpy as np
import polars as pl
import pytest
import tomli_w
from skl2onnx import to_onnx
from sklearn.compose import make_column_transformer
from sklearn.ensemble import RandomForestClassifier
from sklearn.impute import SimpleImputer
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, StandardScaler
from xgboost import XGBClassifier

import lendstream as ls

NUMBERS = ["amount", "bureau_score", "burden", "hour", "share", "idle"]
pytestmark = pytest.mark.usefixtures("without_dropoff")


@pytest.fixture(scope="module")
def frame(table):
    return table.to_pandas().astype({"purpose": "category"})


@pytest.fixture(scope="module")
def loans(frame):
    return frame.dropna(subset="mob6")


def test_an_xgboost_file_with_categories_serves_with_reasons_and_checks(
    lendstream, history, config, table, frame, loans, tmp_path
):
    columns = ["burden", "purpose", "hour", "share", "idle", "bureau_score"]
    model = XGBClassifier(n_estimators=30, enable_categorical=True, min_child_weight=0.1, n_jobs=1)
    model.fit(loans[columns], loans["mob6"]).save_model(tmp_path / "model.json")
    (tmp_path / "config.toml").write_text(tomli_w.dumps(config))
    lendstream(
        "train",
        history,
        "--model",
        tmp_path / "model.json",
        "--config",
        tmp_path / "config.toml",
        "--out",
        tmp_path / "own",
    )
    bundle = ls.Bundle.load(tmp_path / "own")
    scores = bundle.score(table)
    np.testing.assert_allclose(scores["p_default"], model.predict_proba(frame[columns])[:, 1], atol=1e-5)

    outputs = ls.replay(history, bundle)
    assert lendstream("verify", "--history", history, "--history", outputs.path, "--bundle", bundle.path) == ""
    replayed = table.select("application_id").join(outputs.table(), on="application_id", maintain_order="left")
    assert replayed["p_default"].to_list() == scores["p_default"].to_list()
    riskiest = replayed.top_k(20, by="p_default")
    assert all({reason["feature"] for reason in json.loads(each)} & {*columns} for each in riskiest["reasons"])

    unsound = table.head(1).with_columns(income=pl.lit("9,000"), purpose=pl.lit("yacht"))
    decided = ls.assess(unsound, bundle, {"policy": {"cutoffs": {"approve_below": 0.999, "decline_from": 1}}})
    assert decided["decision"].item() == "refer"
    assert decided["rule"].item().startswith("input: income is not a number")

    script = "import sys, lendstream as ls; ls.Bundle.load(sys.argv[1]); print(*sys.modules)"
    loaded = subprocess.run([sys.executable, "-c", script, bundle.path], capture_output=True, text=True, check=True)
    assert not {"xgboost", "sklearn", "onnx", "torch", "faust"} & set(loaded.stdout.split())


def test_a_pipeline_that_fails_on_new_categories_still_scores_them(history, config, table):
    filled = make_pipeline(SimpleImputer(strategy="most_frequent"), OneHotEncoder(handle_unknown="ignore"))
    numbers = make_pipeline(SimpleImputer(), StandardScaler())
    columns = make_column_transformer((numbers, NUMBERS), (OneHotEncoder(), ["purpose"]), (filled, ["education"]))
    loans = table.drop_nulls("mob6").to_pandas()
    model = make_pipeline(columns, LogisticRegression()).fit(loans, loans["mob6"])
    bundle = ls.import_model(model, history, config)
    np.testing.assert_allclose(
        bundle.score(table)["p_default"], model.predict_proba(table.to_pandas())[:, 1], atol=1e-5
    )
    odd = table.head(2).with_columns(purpose=pl.Series(["yacht", None]))
    assert bundle.score(odd)["p_default"].is_between(0, 1).all()
    assert any("cannot take an unknown category of purpose" in note for note in bundle.notes)


def test_an_onnx_graph_needs_its_inputs_named(history, config, table, loans):
    columns = ["amount", "hour", "clicks"]
    values = loans[columns].to_numpy(np.float32)
    model = RandomForestClassifier(10, random_state=0).fit(values, loans["mob6"].astype(int))
    graph = to_onnx(model, values[:1], target_opset={"": 18, "ai.onnx.ml": 3})
    with pytest.raises(ls.UserError, match="3 inputs with no names"):
        ls.import_model(graph, history, config)
    scores = ls.import_model(graph, history, config, inputs=columns).score(table)
    np.testing.assert_allclose(scores["p_default"], model.predict_proba(table[columns].to_numpy())[:, 1], atol=1e-5)


@pytest.mark.parametrize(
    ("column", "message"),
    [("mob3", "a label, an id or the time"), ("age", "protected"), ("mine", "not in the training table")],
)
def test_a_model_that_reads_what_it_must_not_is_refused(history, config, loans, column, message):
    model = XGBClassifier(n_estimators=2, n_jobs=1).fit(loans.assign(mine=1)[["amount", column]], loans["mob6"])
    with pytest.raises(ls.UserError, match=message):
        ls.import_model(model, history, config)


def test_a_model_that_converts_wrongly_is_refused(history, config, loans, tmp_path):
    model = XGBClassifier(n_estimators=20, missing=0, n_jobs=1).fit(loans[["large", "hour"]], loans["mob6"])
    with pytest.raises(ls.UserError, match="does not give the original's probabilities"):
        ls.import_model(model, history, config, out=tmp_path / "own")
    assert not (tmp_path / "own").exists()


@pytest.mark.parametrize(
    ("name", "message"),
    [("model.pkl", "never opened"), ("model.json", "not an ONNX or XGBoost"), ("model.onnx", "not an ONNX or XGBoost")],
)
def test_a_pickle_is_refused_under_any_name(history, config, tmp_path, name, message):
    (tmp_path / name).write_bytes(pickle.dumps(LogisticRegression()))
    with pytest.raises(ls.UserError, match=message):
        ls.import_model(tmp_path / name, history, config)
