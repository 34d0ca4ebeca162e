"""Trained bundles under the Assessor: spelling changes nothing, and what is broken is referred."""

import random
from collections import Counter
from dataclasses import replace

import polars as pl
import pytest

from lendstream.config import Config
from lendstream.engine.policy.assessment import Assessor, Case
from lendstream.errors import UserError
from lendstream.history.reader import History
from lendstream.models.profiling import profile_of_inputs
from lendstream.models.training import train_bundle
from tests.models.credit.loans import FIELDS, applicants, dataset_of, lend
from tests.support.spellings import breakages, model_fields, respell

CONFIG = Config.model_validate({"policy": {"cutoffs": {"approve_below": 0.1, "decline_from": 0.2}}})
RISKY = {"debt": 2.0, "income": 900, "housing": "none", "verified": False, "noise": 0.0}


@pytest.fixture(params=["learnt", "from its inputs, as for format 1"])
def profiled(request, msis_bundle):
    if request.param == "learnt":
        return msis_bundle
    return replace(msis_bundle, profile=profile_of_inputs(msis_bundle.credit.inputs, 4000))


def assess(bundle, applications, config=CONFIG):
    return Assessor(bundle, config).assess([Case(attributes, {}) for attributes in applications])


def test_sound_applications_have_no_issue_and_are_decided(profiled, newcomers):
    results = assess(profiled, newcomers.select(FIELDS).to_dicts())
    assert not any(result.input_issues for result in results)
    assert min(Counter(result.decision for result in results).values()) > 300


def test_a_respelt_application_gets_the_same_assessment(profiled, newcomers):
    sound, rng = newcomers[:500].select(FIELDS).to_dicts(), random.Random(0)
    respelt = [respell(rng, attributes, profiled.profile) for attributes in sound]
    assert assess(profiled, respelt) == assess(profiled, sound)
    assert profiled.credit.score(respelt, [{}] * 500) == profiled.credit.score(sound, [{}] * 500)


def test_a_broken_application_is_referred_and_its_fault_is_no_reason(profiled, newcomers):
    cases = [
        broken
        for attributes in newcomers[:40].select(FIELDS).to_dicts()
        for broken in breakages(attributes, profiled.profile, model_fields(profiled))
    ]
    assert len({case.fault for case in cases}) == 12
    for case, result in zip(cases, assess(profiled, [case.attributes for case in cases]), strict=True):
        assert [issue["field"] for issue in result.input_issues] == [case.field], case
        assert result.decision == "refer", case
        assert result.rule.startswith(f"input: {case.field} is "), case
        assert case.field not in [reason["feature"] for reason in result.reasons], case


def test_the_other_reasons_stay(msis_bundle):
    sound, broken = assess(msis_bundle, [RISKY, RISKY | {"debt": 500}])
    assert sound.reasons[0]["feature"] == "debt"
    assert {reason["feature"] for reason in broken.reasons} >= {"housing", "income"}


def test_a_bundle_keeps_no_value_of_a_protected_field(msis_bundle):
    assert msis_bundle.profile.fields["gender"].values is None
    assert "female" not in (msis_bundle.path / "contents.json").read_text()


def test_training_reads_a_messy_history_as_the_clean_one(history_of, msis_bundle):
    clean, rng = applicants(300).select(FIELDS).to_dicts(), random.Random(1)
    messy = [respell(rng, each, msis_bundle.profile) if rng.random() < 0.4 else each for each in clean]

    def inputs(applications):
        events = [
            {"event_id": f"e{row}", "applicant_id": f"u{row}", "application_id": f"a{row}", "attributes": attributes}
            | {"time": 1_600_000_000_000 + row}
            for row, attributes in enumerate(applications)
        ]
        return dataset_of(history_of(applications=events)).inputs

    assert inputs(messy).equals(inputs(clean))


def test_field_sections_shape_training_and_travel_in_the_bundle(tmp_path):
    people = applicants(400).with_columns(pl.col("debt").cast(pl.String), pl.col("income").fill_null(-999))
    fields = {"DEBT": {"kind": "number", "max": 3}, "income": {"missing": [-999]}, "incme": {"min": 0}}
    config = Config.model_validate({"features": {}, "credit": {"model": "xgboost"}, "fields": fields})
    bundle = train_bundle(lend(tmp_path / "history", people), config, tmp_path / "bundle")
    assert "[fields.incme] names no field" in " ".join(bundle.notes)
    assert bundle.profile.fields["income"].min > 0

    absent, coded, high = assess(bundle, [RISKY | each for each in ({"income": None}, {"income": "-999"}, {"debt": 4})])
    assert coded == absent
    assert absent.input_issues == []
    assert high.rule == "input: debt is above the expected maximum of 3"
    assert bundle.credit.score([RISKY | {"income": -999}], [{}])[0].p_default == absent.p_default

    wrong = Config.model_validate({"features": {}, "fields": {"housing": {"min": 0}}})
    with pytest.raises(UserError, match=r"\[fields.housing\] has the field read as a number"):
        train_bundle(History.open(tmp_path / "history"), wrong, tmp_path / "other")
