"""Which applications the two sides decide differently, and what is known of how those loans fare."""

import math
from dataclasses import dataclass

import polars as pl

from lendstream.analysis.backtest.sides import APPLICATION, Side
from lendstream.history.labels import targets_in
from lendstream.stats import auc

_DECISIONS = "approve", "refer", "decline"


@dataclass(frozen=True)
class Swap:
    """The applications that got one decision from the baseline and one, maybe the same, from the candidate."""

    baseline: str
    candidate: str
    applications: int
    # Loans that were really made and are old enough to tell, and the share of them that defaulted.
    known_loans: int
    default_rate: float | None
    # The candidate's mean p_default: the only guide to applications that never became loans.
    predicted_rate: float | None


@dataclass(frozen=True)
class DecisionChanges:
    target: str
    # For "baseline" and "candidate": how many applications got each decision.
    volumes: dict[str, dict[str, int]]
    swaps: list[Swap]
    # For each side that has scores: the AUC of p_default on the known loans.
    auc: dict[str, float | None]


def paired_decisions(
    baseline: Side, candidate: Side, labels: pl.DataFrame, notes: list[str]
) -> tuple[pl.DataFrame, str]:
    """A row per application that both sides decide, and the target that its `defaulted` stands for."""
    longest_first = [target for target in reversed(targets_in(labels)) if target.startswith("mob")]
    target = next((target for target in longest_first if labels[target].count()), longest_first[0])
    paired = labels.select("application_id", "applicant_id", "time", "credit", defaulted=pl.col(target) == 1)
    for role, side in ("baseline", baseline), ("candidate", candidate):
        renamed = side.scores.select(
            *APPLICATION, pl.col("p_default").alias(f"{role}_p_default"), pl.col("decision").alias(role)
        )
        paired = paired.join(renamed, on=APPLICATION, how="left", maintain_order="left")
    for role, side in ("baseline", baseline), ("candidate", candidate):
        if not side.decides:
            paired = _approve_safest(paired, role, "baseline" if role == "candidate" else None, notes)
    decided = paired.drop_nulls(["baseline", "candidate"]).drop("credit")
    if undecided := len(paired) - len(decided):
        notes.append(f"{undecided:,} applications are left out of the decisions, as a side has none for them.")
    return decided, target


def _approve_safest(paired: pl.DataFrame, role: str, model_role: str | None, notes: list[str]) -> pl.DataFrame:
    """Stands in for missing cut-offs, at the volume of `model_role` or else of the history. Knock-outs still hold."""
    approved = pl.col(model_role) == "approve" if model_role else pl.col("credit") == 1
    risk = pl.when(pl.col(role).is_null() & approved.is_not_null()).then(f"{role}_p_default")
    if paired.select(risk.count()).item():
        notes.append(
            f"The {role} has no cut-offs, so it approves its safest applications, "
            f"as many as the {model_role or 'history'} did."
        )
    verdict = (risk.rank("ordinal") <= approved.sum()).replace_strict({True: "approve", False: "decline"})
    return paired.with_columns(pl.col(role).fill_null(verdict))


def decision_changes(paired: pl.DataFrame, target: str) -> DecisionChanges:
    roles, defaulted = ("baseline", "candidate"), pl.col("defaulted")
    swaps = paired.group_by(pl.col(roles).cast(pl.Enum(_DECISIONS))).agg(
        pl.len(), defaulted.count().alias("known"), defaulted.mean(), pl.col("candidate_p_default").mean()
    )
    scored = [role for role in roles if paired[f"{role}_p_default"].count()]
    known = paired.drop_nulls(["defaulted", *(f"{role}_p_default" for role in scored)])
    aucs = {role: auc(known["defaulted"].to_numpy(), known[f"{role}_p_default"].to_numpy()) for role in scored}
    return DecisionChanges(
        target,
        {role: {decision: int((paired[role] == decision).sum()) for decision in _DECISIONS} for role in roles},
        [Swap(*row) for row in swaps.sort(roles).rows()],
        {role: None if math.isnan(value) else value for role, value in aucs.items()},
    )
