import json
from datetime import UTC, datetime

import pytest

from lendstream.events import CreditScore, DeadLetter, DropoffScore, Intervention
from lendstream.events.encoding import encode_output, output_decoder, output_id, output_struct
from lendstream.history.outputs import scan_outputs
from tests.support import messages

NEW_FIELDS = {"revision": 1, "points": 612.5, "input_issues": [], "terms": {}, "explored": False, "explore_share": None}
REASON = {"feature": "income", "text": "Income is low", "value": 900, "effect": 0.5}
NO_IDS = dict.fromkeys(("applicant_id", "application_id", "time", "bundle", "policy"))
EXAMPLES = [
    (CreditScore, messages.credit_score("s", **NEW_FIELDS, reasons=[REASON], decision="refer", rule="cutoff")),
    (DropoffScore, messages.dropoff_score("d")),
    (Intervention, messages.intervention("i", arm=None, variant=None, last_action="save", risk=0.5, fields={"a": 1})),
    (DeadLetter, messages.dead_letter("l", "activity", b"\xff{") | NO_IDS),
]


@pytest.mark.parametrize(("model", "fields"), EXAMPLES)
def test_every_field_is_written_in_the_models_order(model, fields):
    written = json.loads(encode_output(output_struct(model)(**fields)))
    assert written == fields
    assert list(written) == list(model.model_fields)


@pytest.mark.parametrize(("model", "fields"), EXAMPLES)
def test_the_decoder_reads_what_pydantic_reads(model, fields):
    message = json.dumps(fields).encode()
    read, expected = output_decoder(model)(message), model.model_validate_json(message)
    for name in model.model_fields.keys() - {"reasons"}:
        assert getattr(read, name) == getattr(expected, name)


def test_a_score_with_no_decision_has_neither_key():
    score = output_struct(CreditScore)(**messages.credit_score("s", **NEW_FIELDS), decision=None, rule=None)
    assert CreditScore.model_fields.keys() - json.loads(encode_output(score)).keys() == {"decision", "rule"}


def test_a_score_from_before_revisions_is_the_first_and_has_no_issues(tmp_path):
    message = json.dumps(messages.credit_score("s", time="2020-01-01T00:00:00.000Z", reasons=[REASON]))
    score = output_decoder(CreditScore)(message.encode())
    assert (score.revision, score.input_issues, score.time) == (1, [], datetime(2020, 1, 1, tzinfo=UTC))
    assert score.reasons[0].text == "Income is low"
    (tmp_path / "scores.jsonl").write_text(message)
    table = scan_outputs("credit-scores", [tmp_path / "scores.jsonl"]).select("revision", "input_issues")
    assert table.collect().rows() == [(1, "[]")]


@pytest.mark.parametrize(
    "fault",
    [{"p_default": 1.5}, {"targets": {"mob1": -1}}, {"revision": 0}, {"id": ""}, {"time": "2020-01-01T00:00:00"}],
)
def test_the_models_limits_apply(fault):
    with pytest.raises(ValueError, match=next(iter(fault))):
        output_decoder(CreditScore)(json.dumps(messages.credit_score("s") | fault).encode())


@pytest.mark.parametrize("message", [None, b"", b"[]", b'{"x":' + b"[" * 100_000])
def test_what_is_no_output_raises_value_error(message):
    with pytest.raises(ValueError, match=r"truncated|Expected|nested"):
        output_decoder(DropoffScore)(message)


def test_ids_cannot_be_shifted_between_the_parts_of_a_cause():
    assert output_id("ab", "c") != output_id("a", "bc")
