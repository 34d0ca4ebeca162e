"""The two sides of a backtest: what really happened, or what a bundle and a policy would have done."""

from dataclasses import dataclass
from typing import Any

import msgspec
import polars as pl

from lendstream._util.progress import progress
from lendstream.config import Config
from lendstream.events import topics
from lendstream.history.reader import History
from lendstream.history.slices import count_rows
from lendstream.models.bundle import Bundle
from lendstream.simulator.local_replay import replay_outputs

_SCORES = {"application_id": pl.String, "p_default": pl.Float64, "decision": pl.String}
_INTERVENTIONS = dict.fromkeys(("application_id", "rule", "trigger", "status", "reason"), pl.String)


@dataclass(frozen=True)
class Side:
    name: str
    # One row per application: application_id, p_default and decision, either of which may be null.
    scores: pl.DataFrame
    # application_id, rule, trigger, status and reason.
    interventions: pl.DataFrame
    # False for a policy with no cut-offs, which approves nobody by itself.
    decides: bool


def as_it_happened(history: History, labels: pl.DataFrame) -> Side:
    """The lender's final decisions, with the scores and interventions that were recorded."""
    decision = pl.col("credit").replace_strict({1: "approve", 0: "decline"}, return_dtype=pl.String)
    recorded = _first_scores(history.outputs(topics.CREDIT_SCORES).sort("time", "id").select(*_SCORES).collect())
    scores = labels.select("application_id", decision=decision).join(
        recorded.drop("decision"), on="application_id", how="left"
    )
    live = history.outputs(topics.INTERVENTIONS).filter(pl.col("replayed").ne_missing(True))
    # A lender's own log may name no rule or trigger. Its contacts are then taken to be about finishing the form.
    named = live.with_columns(pl.col("rule").fill_null("unnamed"), pl.col("trigger").fill_null("dropoff_risk"))
    return Side("what happened", scores, named.select(*_INTERVENTIONS).collect(), decides=True)


class _Score(msgspec.Struct):
    application_id: str
    p_default: float | None
    decision: str | None = None


class _Intervention(msgspec.Struct):
    application_id: str
    rule: str
    trigger: str
    status: str
    reason: str


def replayed(history: History, bundle: Bundle, config: Config) -> Side:
    """Runs the real engine over the history."""
    decoders: dict[str, msgspec.json.Decoder[Any]] = {
        topics.CREDIT_SCORES: msgspec.json.Decoder(_Score),
        topics.INTERVENTIONS: msgspec.json.Decoder(_Intervention),
    }
    rows: dict[str, list[tuple[object, ...]]] = {topic: [] for topic in decoders}
    with progress("Replaying", count_rows(history)) as advance:
        for result in replay_outputs(history, bundle, config):
            for (topic, _), records in result.outputs.items():
                if decoder := decoders.get(topic):
                    rows[topic] += (msgspec.structs.astuple(decoder.decode(value)) for _, value in records)
            advance(result.tally.events.total())
    return Side(
        f"bundle {bundle.version} with policy {config.policy.version}",
        _first_scores(pl.DataFrame(rows[topics.CREDIT_SCORES], _SCORES, orient="row")),
        pl.DataFrame(rows[topics.INTERVENTIONS], _INTERVENTIONS, orient="row"),
        decides=config.policy.cutoffs is not None,
    )


def _first_scores(scores: pl.DataFrame) -> pl.DataFrame:
    return scores.unique("application_id", keep="first", maintain_order=True)
