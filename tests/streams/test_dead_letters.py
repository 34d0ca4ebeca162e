import json

import pytest

from lendstream.cli import main
from lendstream.errors import UserError
from lendstream.events.control import REPLAYED_HEADER
from lendstream.events.partitioning import partition_of
from lendstream.streams.dead_letters import resubmit
from tests.support.kafka import as_bytes, kafka_arguments, produce, records_of
from tests.support.messages import dead_letter, event

pytestmark = pytest.mark.kafka
VALID = as_bytes(event(action="login"))
LARGE = as_bytes(event("e2", action="upload", attributes={"text": "x" * 100_000}))


def add_dead_letter(settings, letter_id, message, **options):
    [offset] = produce(settings, "activity", message, **options)
    produce(settings, "dead-letters", dead_letter(letter_id, "activity", message, offset))


def resubmitted(settings):
    return [record for record in records_of(settings, "activity") if record.key]


def test_all_sends_each_valid_message_once_and_says_why_not_the_rest(kafka_settings, capsys):
    add_dead_letter(kafka_settings, "valid", VALID, headers=[REPLAYED_HEADER])
    add_dead_letter(kafka_settings, "again", VALID)
    add_dead_letter(kafka_settings, "broken", b"{")
    add_dead_letter(kafka_settings, "truncated", LARGE)
    produce(kafka_settings, "dead-letters", dead_letter("webhook", "interventions", b"{}"))

    main(["resubmit", "--all", *kafka_arguments(kafka_settings)])

    out, err = capsys.readouterr()
    assert out.split() == ["valid", "truncated"]
    assert "broken: still not valid" in err
    assert "webhook: it came from interventions" in err
    assert [(r.key, r.partition, r.value, list(r.headers)) for r in resubmitted(kafka_settings)] == [
        (b"u1", partition_of(b"u1", 2), VALID, [REPLAYED_HEADER]),
        (b"u1", partition_of(b"u1", 2), LARGE, []),
    ]


def test_a_corrected_message_replaces_the_original(kafka_settings, tmp_path):
    add_dead_letter(kafka_settings, "broken", b"{")
    with pytest.raises(SystemExit, match="0 resubmitted, 1 not sent"):
        main(["resubmit", "broken", *kafka_arguments(kafka_settings)])

    (tmp_path / "mended.json").write_bytes(VALID + b"\n")
    main(["resubmit", "broken", "--corrected", str(tmp_path / "mended.json"), *kafka_arguments(kafka_settings)])
    assert [json.loads(record.value) for record in resubmitted(kafka_settings)] == [json.loads(VALID)]


def test_a_truncated_letter_whose_original_is_gone_is_refused(kafka_settings):
    produce(kafka_settings, "activity", VALID)
    letters = dead_letter("other", "activity", LARGE, offset=0), dead_letter("gone", "activity", LARGE, offset=7)
    produce(kafka_settings, "dead-letters", *letters)

    outcome = resubmit(kafka_settings, ["other", "gone"])
    assert ["no longer holds the original" in reason for reason in outcome.refused.values()] == [True, True]
    assert resubmitted(kafka_settings) == []


def test_an_unknown_id_sends_nothing(kafka_settings):
    add_dead_letter(kafka_settings, "valid", VALID)
    with pytest.raises(UserError, match="no dead letter with id 'typo'"):
        resubmit(kafka_settings, ["valid", "typo"])
    assert resubmitted(kafka_settings) == []
