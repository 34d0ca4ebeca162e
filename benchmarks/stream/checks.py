"""A timed run counts only if its outputs are right."""

from collections import Counter

import msgspec
import polars as pl

from benchmarks.stream.rig import Rig
from lendstream.events.outputs import MAX_JOURNEY_STEPS
from lendstream.events.topics import ACTIVITY, APPLICATIONS, CREDIT_SCORES, DEAD_LETTERS, DROPOFF_SCORES


class Output(msgspec.Struct):
    id: str
    p_dropoff: float | None = None
    p_approve: float | None = None
    p_default: float | None = None


def expected_outputs(rig: Rig, events: pl.DataFrame) -> Counter:
    """By output topic, counted from the events alone."""
    if rig.contender.bundle is None:
        return Counter({DROPOFF_SCORES: (events["topic"] == ACTIVITY).sum()})
    submitted = (pl.col("topic") == APPLICATIONS).cum_sum().over("journey") > 0
    steps = (
        events.with_columns(journey=pl.col("message").str.extract('"application_id":"([^"]*)"'))
        .filter(pl.col("journey").is_not_null(), pl.col("topic") == ACTIVITY, ~submitted)
        .group_by("journey")
        .len()["len"]
    )
    return Counter(
        {DROPOFF_SCORES: steps.clip(0, MAX_JOURNEY_STEPS).sum(), CREDIT_SCORES: (events["topic"] == APPLICATIONS).sum()}
    )


def check_outputs(rig: Rig, events: pl.DataFrame) -> None:
    decode, found, ids = msgspec.json.Decoder(Output).decode, Counter(), set()
    for message in rig.messages(DROPOFF_SCORES, CREDIT_SCORES, DEAD_LETTERS):
        output = decode(message.value())
        chances = [chance for chance in (output.p_dropoff, output.p_approve, output.p_default) if chance is not None]
        assert chances and 0 <= min(chances) <= max(chances) <= 1, message.value()
        found[message.topic().removeprefix(f"{rig.settings.prefix}.")] += 1
        ids.add(output.id)
    assert len(ids) == found.total(), f"{rig.contender.name} repeated {found.total() - len(ids)} outputs"
    assert found == (expected := expected_outputs(rig, events)), f"{rig.contender.name} gave {found}, not {expected}"
