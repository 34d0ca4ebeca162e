"""How often each side's rules fire, and how often they are right."""

from collections import Counter
from dataclasses import dataclass

import polars as pl

from lendstream.analysis.backtest.sides import Side
from lendstream.config.labels import LabelSettings
from lendstream.events import topics
from lendstream.history.journeys import journey_steps
from lendstream.history.reader import History

# What each trigger tries to foresee.
_RISKS = {"dropoff_risk": "dropoff", "stalled": "dropoff", "undrawn": "undrawn", "review": "default"}
_KEY = "application_id", "risk"
_STATUS, _CAME_TRUE = pl.col("status"), pl.col("came_true")
_PASSED_GATE = _STATUS != "suppressed"


@dataclass(frozen=True)
class RuleResult:
    rule: str
    fired: int
    sent: int
    held_out: int
    # By reason.
    suppressed: dict[str, int]
    # Among applications with a known end: how often the rule's risk came true when it fired, and when it sent,
    # and the share of all that came true for which it fired.
    precision: float | None
    sent_precision: float | None
    recall: float | None


@dataclass(frozen=True)
class ContactSwap:
    """The applications that pass the gate for one risk on one side only, or on both."""

    risk: str
    reached_by: str
    applications: int
    precision: float | None


@dataclass(frozen=True)
class ContactChanges:
    # For "baseline" and "candidate".
    rules: dict[str, list[RuleResult]]
    swaps: list[ContactSwap]


def known_risks(
    history: History, settings: LabelSettings, labels: pl.DataFrame, default_target: str, notes: list[str]
) -> pl.DataFrame:
    """A row per application and risk: `time`, whether it `came_true` (null if unknown), and its `weight`."""
    journeys = journey_steps(history, settings).filter(pl.col("step") == 1).unique("application_id", keep="first")
    risks = {
        "dropoff": journeys.select("application_id", "time", came_true="dropped").collect(),
        # Whole cohorts only: a young one has its draws, but not yet its silences.
        "undrawn": labels.select(
            "application_id",
            "time",
            came_true=pl.when(pl.col("time") + settings.draw_90_ms <= history.watched_until(pl.col("time"))).then(
                pl.col("draw_90") == 0
            ),
        ),
        "default": labels.select("application_id", "time", came_true=pl.col(default_target) == 1),
    }
    table = pl.concat(rows.with_columns(risk=pl.lit(risk)) for risk, rows in risks.items())
    return _discount_real_contacts(table, history, notes)


def _discount_real_contacts(risks: pl.DataFrame, history: History, notes: list[str]) -> pl.DataFrame:
    """A real contact may have changed the end. The holdout, drawn from the same people, stands in for those."""
    real = history.outputs(topics.INTERVENTIONS).filter(
        pl.col("replayed").ne_missing(True), pl.col("trigger").ne_missing("review")
    )
    arms = _with_risk(real.with_columns(pl.col("trigger").fill_null("stalled")).collect()).group_by(_KEY)
    risks = risks.join(arms.agg(sent=(_STATUS == "send").any(), held=(_STATUS == "holdout").any()), _KEY, "left")
    sent, held = pl.col("sent").fill_null(False), pl.col("held").fill_null(False) & ~pl.col("sent").fill_null(False)
    has_holdout = held.any().over("risk")
    stands_for = ((sent | held).sum() / held.sum()).over("risk")
    if replaced := len(risks.filter(sent & has_holdout)):
        notes.append(f"{replaced:,} applications were really contacted. Precision takes the holdout in their place.")
    if swayed := len(risks.filter(sent & ~has_holdout)):
        notes.append(f"{swayed:,} applications were really contacted, with no holdout, so precision may be too low.")
    weight = pl.when(sent & has_holdout).then(0).when(held).then(stands_for).otherwise(1)
    return risks.with_columns(weight=weight).drop("sent", "held")


def contact_changes(baseline: Side, candidate: Side, risks: pl.DataFrame) -> ContactChanges:
    """Only interventions about an application in `risks` count."""
    sides = {"baseline": baseline, "candidate": candidate}
    fired = {role: _with_risk(side.interventions).join(risks, _KEY) for role, side in sides.items()}
    rules = {
        role: [_rule_result(rows, risks) for rows in interventions.sort("rule").partition_by("rule")]
        for role, interventions in fired.items()
    }
    # With the holdout, which stands in for those whom a real contact may have swayed.
    reached = pl.concat(rows.filter(_PASSED_GATE).with_columns(side=pl.lit(role)) for role, rows in fired.items())
    side = pl.when(pl.col("side").n_unique() > 1).then(pl.lit("both")).otherwise(pl.col("side").first())
    applications = reached.group_by(_KEY).agg(side.alias("side"), pl.first("came_true", "weight"))
    groups = applications.sort("risk", "side").partition_by("risk", "side", as_dict=True)
    swaps = [ContactSwap(risk, reached_by, len(rows), _precision(rows)) for (risk, reached_by), rows in groups.items()]
    return ContactChanges(rules, swaps)


def _with_risk(interventions: pl.DataFrame) -> pl.DataFrame:
    return interventions.with_columns(risk=pl.col("trigger").replace_strict(_RISKS, default=None))


def _rule_result(fired: pl.DataFrame, risks: pl.DataFrame) -> RuleResult:
    sent, reasons = fired.filter(_STATUS == "send"), fired.filter(_STATUS == "suppressed")["reason"]
    came_true = _weight(risks.filter(_CAME_TRUE, risk=fired["risk"][0]))
    return RuleResult(
        fired["rule"][0],
        len(fired),
        len(sent),
        len(fired.filter(_STATUS == "holdout")),
        dict(Counter(reasons.fill_null("unstated").sort()).most_common()),
        _precision(fired),
        _precision(fired.filter(_PASSED_GATE)),
        _weight(fired.filter(_CAME_TRUE)) / came_true if came_true else None,
    )


def _precision(rows: pl.DataFrame) -> float | None:
    known = _weight(rows.drop_nulls("came_true"))
    return _weight(rows.filter(_CAME_TRUE)) / known if known else None


def _weight(rows: pl.DataFrame) -> float:
    return float(rows.unique(_KEY)["weight"].sum())
