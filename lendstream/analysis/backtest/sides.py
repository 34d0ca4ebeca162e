"""The two sides of a backtest: what really happened, or what a bundle and a policy would have done."""

from dataclasses import dataclass

import polars as pl

from lendstream._util.progress import progress
from lendstream.config import Config
from lendstream.events import topics
from lendstream.history.outputs import decode_outputs, standing_scores
from lendstream.history.reader import History
from lendstream.history.slices import count_rows
from lendstream.models.bundle import Bundle
from lendstream.simulator.local_replay import replay_outputs

APPLICATION = ["applicant_id", "application_id"]
_SCORES = [*APPLICATION, "time", "revision", "p_draw", "p_default", "decision", "rule"]
_INTERVENTIONS = ["application_id", "rule", "trigger", "status", "reason"]


@dataclass(frozen=True)
class Side:
    """The decisions and interventions of the baseline or of the candidate."""

    name: str
    # For each application's standing revision: its ids, p_draw, p_default, decision and rule. These four may be null.
    scores: pl.DataFrame
    # application_id, rule, trigger, status and reason.
    interventions: pl.DataFrame
    # False for a policy with no cut-offs or bands, which approves nobody by itself.
    decides: bool


def as_it_happened(history: History, labels: pl.DataFrame) -> Side:
    """The lender's final decisions, with the scores and interventions that were recorded."""
    decision = pl.col("credit").replace_strict({1: "approve", 0: "decline"}, return_dtype=pl.String)
    recorded = _standing(history.outputs(topics.CREDIT_SCORES), labels)
    scores = labels.select(*APPLICATION, decision=decision).join(recorded.drop("decision"), on=APPLICATION, how="left")
    live = history.outputs(topics.INTERVENTIONS).filter(pl.col("replayed").ne_missing(True))
    # A lender's own log may name no rule or trigger. Its contacts are then taken to be about finishing the form.
    named = live.with_columns(pl.col("rule").fill_null("unnamed"), pl.col("trigger").fill_null("dropoff_risk"))
    return Side("what happened", scores, named.select(*_INTERVENTIONS).collect(), decides=True)


def replayed(history: History, labels: pl.DataFrame, bundle: Bundle, config: Config) -> Side:
    """Runs the real engine over the history."""
    wanted = {topics.CREDIT_SCORES: _SCORES, topics.INTERVENTIONS: _INTERVENTIONS}
    tables = {topic: [decode_outputs(topic, [], columns)] for topic, columns in wanted.items()}
    with progress("Replaying", count_rows(history)) as advance:
        for result in replay_outputs(history, bundle, config):
            for (topic, _), records in result.outputs.items():
                if topic in wanted:
                    tables[topic].append(decode_outputs(topic, [value for _, value in records], wanted[topic]))
            advance(result.tally.events.total())
    return Side(
        f"bundle {bundle.version} with policy {config.policy_version}",
        _standing(pl.concat(tables[topics.CREDIT_SCORES]).lazy(), labels),
        pl.concat(tables[topics.INTERVENTIONS]),
        decides=config.policy.decides_by_score,
    )


def _standing(scores: pl.LazyFrame, labels: pl.DataFrame) -> pl.DataFrame:
    return standing_scores(scores.select(_SCORES), labels.lazy()).drop("time", "revision").collect()
