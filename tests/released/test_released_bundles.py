import msgspec
import pytest

from lendstream.models.bundle import Bundle
from tests.released.stored import assert_as_released, expected


def test_each_bundle_keeps_its_version(released):
    versions = {folder.name: Bundle.load(folder).version for folder in (released / "bundles").iterdir()}
    assert versions == expected(released, "bundles")["versions"]


@pytest.mark.parametrize(("name", "model"), [("serving", "msis+xgboost"), ("challenger", "xgboost")])
def test_a_credit_model_gives_the_same_probabilities_and_reasons(released, name, model):
    answers, credit = expected(released, "bundles"), Bundle.load(released / "bundles" / name).credit
    scores = [
        {
            **{field: getattr(score, field) for field in ("p_approve", "p_draw", "p_default", "targets")},
            "reasons": msgspec.to_builtins(score.reasons, enc_hook=dict),
        }
        for score in credit.score(answers["attributes"], answers["features"])
    ]
    assert credit.name == model
    assert_as_released(scores, answers["scores"][name])
