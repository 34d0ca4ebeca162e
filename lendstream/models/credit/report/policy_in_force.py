"""What the model that ships would decide for the history's applications, under the config's policy."""

from collections import Counter
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import polars as pl
from numpy.typing import NDArray

from lendstream.config import Config
from lendstream.config.decisions import Cutoffs
from lendstream.engine.policy.assessment import Assessment, Assessor, Case
from lendstream.events.values import Value
from lendstream.models.bundle import Bundle
from lendstream.models.credit.encoding_kernels import Doubles
from lendstream.models.credit.training_set import TrainingSet
from lendstream.reports import Section, charts, tables
from lendstream.reports.tables import ranged_percent
from lendstream.stats import rate_estimate

# Comparing groups takes more applications than counting decisions does.
_MOST_ROWS, _MOST_ROWS_WITH_GROUPS = 5000, 20_000
_MOST_RULES, _MOST_REASONS = 20, 15
# The approval rate to stand in for a policy when the history has no rejects to take one from.
_FALLBACK_APPROVAL_RATE = 0.8


class Cutoff(NamedTuple):
    p_default: float
    approval_rate: float


@dataclass(frozen=True)
class Decided:
    """Evenly spaced applications of the history, each with what a worker would make of it."""

    dataset: TrainingSet
    assessments: list[Assessment]
    stand_in: Cutoff | None
    """The cut-off that was assumed, if the policy has neither cut-offs nor bands."""

    def given(self, decision: str) -> NDArray[np.bool_]:
        return np.array([each.decision == decision for each in self.assessments])

    @property
    def policy_in_words(self) -> str:
        if self.stand_in is None:
            return "the config's policy"
        return (
            f"a cut-off of {self.stand_in.p_default:.4f}, which approves {self.stand_in.approval_rate:.0%} and stands "
            "in for the cut-offs or bands that the config lacks"
        )


def decide_history(bundle: Bundle, dataset: TrainingSet, risks: Doubles, config: Config) -> Decided:
    """`risks` are a sample of the bundle's `p_default`."""
    stand_in = None
    if not config.policy.decides_by_score:
        decisions = dataset.target("credit")
        rate = float(np.nanmean(decisions)) if (decisions == 0).any() else _FALLBACK_APPROVAL_RATE
        stand_in = Cutoff(float(np.nextafter(np.quantile(risks, rate), 1)), rate)
        cutoffs = Cutoffs(approve_below=stand_in.p_default, decline_from=stand_in.p_default)
        config = config.model_copy(update={"policy": config.policy.model_copy(update={"cutoffs": cutoffs})})
    most = _MOST_ROWS_WITH_GROUPS if dataset.protected else _MOST_ROWS
    dataset = dataset.part(slice(None, None, 1 + len(dataset) // most))
    fields, features = (_rows(columns, len(dataset)) for columns in (dataset.fields, dataset.features))
    return Decided(dataset, Assessor(bundle, config).assess(list(map(Case, fields, features))), stand_in)


def _rows(columns: dict[str, pl.Series], count: int) -> list[dict[str, Value]]:
    return pl.DataFrame(columns).to_dicts() if columns else [{} for _ in range(count)]


def policy_section(decided: Decided, target: str) -> Section:
    labels, count = decided.dataset.target(target), len(decided.dataset)
    risks = np.array([each.p_default for each in decided.assessments])

    def row(name: str, members: NDArray[np.bool_]) -> list[tables.Cell]:
        known = labels[members & ~np.isnan(labels)]
        mean = tables.percent(risks[members].mean() if members.any() else None)
        return [name, int(members.sum()), tables.percent(members.mean()), mean, ranged_percent(rate_estimate(known))]

    headers = ["Applications", "Share", "Mean p_default", "Default rate, known loans"]
    split = [row(decision, decided.given(decision)) for decision in ("approve", "refer", "decline")]
    rules = np.array([f"{each.decision}, {each.rule}" for each in decided.assessments])
    by_rule = [row(rule, rules == rule) for rule, _ in Counter(rules.tolist()).most_common(_MOST_RULES)]
    text = (
        f"{count:,} applications from all through the history, decided as a worker would by the model that ships, "
        f"under {decided.policy_in_words}. Input checks and knock-outs apply, and the random cell does not. The model "
        "was trained on these loans, so their default rates flatter it: those under Cut-offs are from the test."
    )
    return Section(
        "Policy in force",
        [text, tables.table(["Decision", *headers], split), tables.table(["What decided", *headers], by_rule)],
    )


def reasons_section(decided: Decided) -> Section:
    declines = [each.reasons for each in decided.assessments if each.decision == "decline"]
    text = (
        "A reason is an input, or a group of related ones, that scores worse than it does on average among all "
        "applicants. That is the second of the two methods in the commentary to Regulation B. A knock-out that "
        f"declines comes first. Of {len(declines):,} declines above, {declines.count([]):,} have no reason."
    )
    given = Counter(reason["code"] for reasons in declines for reason in reasons)
    firsts = Counter(reasons[0]["code"] for reasons in declines if reasons)
    texts = {reason["code"]: reason["text"] for reasons in declines for reason in reasons}
    rows: list[list[tables.Cell]] = [
        [code, texts[code], tables.percent(count / len(declines)), tables.percent(firsts[code] / len(declines))]
        for code, count in given.most_common()
    ]
    commonest = {code: count / len(declines) for code, count in given.most_common(_MOST_REASONS)}
    chart = charts.bars("The commonest reasons", commonest, percent=True, label="Share of declines")
    table = tables.table(["Code", "Text", "Among the reasons", "First reason"], rows)
    return Section("Reasons among declines", [text, table, chart] if rows else [text])
