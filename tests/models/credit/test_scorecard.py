import csv
import math

import numpy as np
import polars as pl
import pytest

from lendstream.config import Config
from lendstream.models.training import train_bundle
from lendstream.stats import auc
from tests.models.credit.loans import FIELDS, applicants, lend, score

FORMULA = "=1+1"
PEOPLE = applicants(3000, policy="poor").with_columns(
    pl.col("housing").replace("none", FORMULA),
    debt=pl.when(pl.col("debt") > 1.5).then(-9.0).otherwise("debt"),
)


@pytest.fixture(scope="module")
def bundle(tmp_path_factory):
    credit = {"model": "scorecard", "points": {"base": 500, "base_odds": 20, "to_double": 40}}
    sections = {"credit": credit, "fields": {"debt": {"special": [-9]}}, "labels": {"horizon": 9}}
    history = lend(tmp_path_factory.mktemp("history"), PEOPLE, FIELDS)
    return train_bundle(history, Config.model_validate({"features": {}, **sections}), tmp_path_factory.mktemp("bundle"))


@pytest.fixture(scope="module")
def card(bundle):
    with (bundle.path / "credit/scorecard.csv").open() as file:
        return list(csv.DictReader(file))


def by_hand(card, fields):
    base, *lines = card
    total = int(base["points"])
    for name in {line["input"] for line in lines}:
        own, value = [line for line in lines if line["input"] == name], fields.get(name)
        written = "missing" if value is None else f"{value:g}" if isinstance(value, float) else str(value).lower()
        found = [line for line in own if line["value"].lstrip("'") == written] or [
            line
            for line in own
            if line["value"] == "any other"
            or (not line["value"] and float(line["above"] or "-inf") < value <= float(line["up_to"] or "inf"))
        ]
        (line,) = found
        total += int(line["points"])
    return total


def test_the_exported_table_gives_every_score_exactly(bundle, card):
    edges = [(line["input"], float(line["up_to"])) for line in card if line["up_to"]]
    rows = PEOPLE[:200].select(FIELDS).to_dicts()
    rows += [rows[0] | {name: near} for name, edge in edges for near in (edge, math.nextafter(edge, math.inf))]
    rows += [{}, rows[0] | {"housing": "boat"}, rows[0] | {"debt": -9.0}]
    results = bundle.credit.score(rows, [{}] * len(rows))
    assert [result.points for result in results] == [by_hand(card, row) for row in rows]
    odds = 20 * 2 ** ((np.array([result.points for result in results]) - 500) / 40)
    assert [result.p_default for result in results] == pytest.approx(1 / (1 + odds), rel=1e-5)


def test_a_special_code_has_its_own_line(card):
    points = {line["value"] or line["up_to"]: int(line["points"]) for line in card if line["input"] == "debt"}
    assert points["-9"] == min(points.values())


def test_a_category_is_no_formula_in_a_spreadsheet(card):
    assert f"'{FORMULA}" in {line["value"] for line in card}


def test_p_default_is_of_the_configured_horizon(bundle):
    (result,) = score(bundle, PEOPLE[:1])
    assert list(result.targets)[-4:] == ["mob1", "mob3", "mob6", "mob9"]
    assert result.p_default == result.targets["mob9"]


def test_it_ranks_nearly_as_its_teacher_does(msis_bundle, scorecard_bundle, newcomers):
    defaults = (newcomers["period"] > 0).to_numpy().astype(float)
    teacher, card = (
        auc(defaults, np.array([result.p_default for result in score(bundle, newcomers)]))
        for bundle in (msis_bundle, scorecard_bundle)
    )
    assert card > teacher - 0.005
