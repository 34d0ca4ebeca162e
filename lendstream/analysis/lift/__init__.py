"""Measures what interventions achieve, by comparing the people assigned to contact with the holdout."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import polars as pl

from lendstream._util.terminal import text_table
from lendstream.analysis.lift.estimate import Arm, Comparison, Stratum, compare
from lendstream.analysis.lift.participants import PASSED_GATE, Goal, entrants, follow_up, trial_records
from lendstream.config import Config
from lendstream.config.policy import Policy
from lendstream.errors import UserError
from lendstream.events import topics
from lendstream.history.reader import History
from lendstream.reports.tables import MISSING, percent

_TITLES = {"completion": "Completion of applications", "draw": "Drawing of approved loans"}
_EARLY = "\nThe interval excludes 0, but so early a verdict takes p < 0.001: repeated looks find chance effects."
_HEADERS = "people", "contact arm", "rate", "holdout", "rate", "lift, points", "95% interval"


@dataclass(frozen=True)
class GoalLift:
    # Intention to treat: everyone for whom a rule fired, whether or not the contact was then suppressed.
    assigned: Comparison
    # Only those whom the gate let through. None if that is everyone, or if the holdout never met the gate.
    past_gate: Comparison | None
    # By the rule that fired first for the person. Later rules' contacts are part of the effect.
    by_first_rule: dict[str, Comparison]
    too_recent: int
    # People under a policy that put everyone in one arm.
    unmatched: int


@dataclass(frozen=True)
class VariantLift:
    """The people who were sent one variant of a rule, as the contact arm, against those who were sent `baseline`."""

    rule: str
    variant: str
    baseline: str
    comparison: Comparison


@dataclass(frozen=True)
class LiftReport:
    goals: dict[Goal, GoalLift]
    variants: list[VariantLift]
    smallest_lift: float
    notes: list[str]


def measure_lift(
    history: History,
    config: Config,
    interventions: Path | None = None,
    *,
    smallest_lift: float = 0.03,
    include_replayed: bool = False,
) -> LiftReport:
    """`interventions` is read with the history's own. `smallest_lift` sets how many people are enough."""
    if interventions and not (interventions.is_file() and interventions.suffix in (".jsonl", ".parquet")):
        raise UserError(f"--interventions: expected an existing .jsonl or .parquet file, found {interventions}.")
    notes: list[str] = []
    logged = history.outputs(topics.INTERVENTIONS, *filter(None, [interventions]))
    records = trial_records(logged, include_replayed, notes)
    planned_holdout = config.policy.holdout if 0 < config.policy.holdout < 1 else Policy().holdout

    def compared(people: pl.DataFrame) -> Comparison:
        return compare(_strata(people), smallest_lift, planned_holdout)

    goals: dict[Goal, GoalLift] = {}
    goal: Goal
    for goal in "completion", "draw":
        people = follow_up(entrants(records, goal), goal, history, config.labels)
        if people.is_empty():
            continue
        if people["success"].count() and not people["success"].any():
            notes.append(f"The history shows no {goal} for anyone in the trial. Check that it is the right history.")
        assigned, too_recent = compared(people), people["success"].null_count()
        past_gate = None
        if "holdout" in people.filter(~PASSED_GATE)["arm"]:
            past_gate = compared(follow_up(entrants(records.filter(PASSED_GATE), goal), goal, history, config.labels))
        by_rule = people.drop_nulls("rule").sort("rule").partition_by("rule", as_dict=True)
        goals[goal] = GoalLift(
            assigned,
            past_gate,
            {rule: compared(group) for (rule,), group in by_rule.items()},
            too_recent,
            len(people) - too_recent - assigned.contact_people - assigned.holdout_people,
        )
    return LiftReport(goals, list(_compare_variants(records, history, config, smallest_lift)), smallest_lift, notes)


def _compare_variants(
    records: pl.DataFrame, history: History, config: Config, smallest_lift: float
) -> Iterator[VariantLift]:
    """A person counts from the rule's first message. Nothing before that can depend on their variant."""
    sent = records.filter(status="send").drop_nulls("variant")
    firsts = sent.unique(["rule", "applicant_id"], keep="first", maintain_order=True)
    for (rule, goal), entered in sorted(firsts.partition_by("rule", "goal", as_dict=True).items()):
        people = follow_up(entered, goal, history, config.labels)
        baseline, *others = people["variant"].unique().sort()
        for variant in others:
            arm = pl.col("variant").replace_strict({variant: "contact", baseline: "holdout"}, default=None)
            strata = _strata(people.with_columns(arm=arm).drop_nulls("arm"))
            yield VariantLift(rule, variant, baseline, compare(strata, smallest_lift, 0.5))


def _strata(people: pl.DataFrame) -> list[Stratum]:
    """One per policy version that has both arms, since each version may hold out another share."""
    tallies = people.drop_nulls("success").group_by("policy", "arm").agg(pl.len(), pl.col("success").sum())
    arms = {(policy, arm): Arm(count, successes) for policy, arm, count, successes in tallies.sort("policy").rows()}
    return [
        Stratum(tally, arms[policy, "holdout"])
        for (policy, arm), tally in arms.items()
        if arm == "contact" and (policy, "holdout") in arms
    ]


def describe_lift(report: LiftReport) -> str:
    parts = [part for goal, lift in report.goals.items() for part in _describe_goal(goal, lift, report.smallest_lift)]
    return "\n\n".join([*parts, *_describe_variants(report.variants), *report.notes])


def _describe_variants(variants: list[VariantLift]) -> Iterator[str]:
    if variants:
        headers = "variants", "sent the first", "rate", "sent the second", "rate", "difference, points", "95% interval"
        rows = [
            [*_row(f"{each.rule}: {each.variant} against {each.baseline}", each.comparison), each.comparison.verdict]
            for each in variants
        ]
        yield text_table("Variants", (*headers, "verdict"), rows)


def _describe_goal(goal: str, lift: GoalLift, smallest_lift: float) -> Iterator[str]:
    groups = {"all assigned": lift.assigned}
    if lift.past_gate:
        groups["past the gate"] = lift.past_gate
    if len(lift.by_first_rule) > 1:
        groups |= {f"first rule {rule}": comparison for rule, comparison in lift.by_first_rule.items()}
    yield text_table(_TITLES[goal], _HEADERS, [_row(name, comparison) for name, comparison in groups.items()])
    sentences = [_verdict(goal, lift.assigned, smallest_lift)]
    if lift.too_recent:
        sentences.append(f"{lift.too_recent:,} people are left out, as it is too early to tell how they fare.")
    if lift.unmatched:
        sentences.append(f"{lift.unmatched:,} people are left out, as their policy has nobody in the other arm.")
    yield "\n".join(sentences)


def _row(name: str, row: Comparison) -> list[str]:
    return [
        name,
        f"{row.contact_people:,}",
        percent(row.contact_rate, 2),
        f"{row.holdout_people:,}",
        percent(row.holdout_rate, 2),
        _points(row.lift),
        MISSING if row.lift is None else f"{_points(row.low)} to {_points(row.high)}",
    ]


def _verdict(goal: str, result: Comparison, smallest_lift: float) -> str:
    people, wanted = result.contact_people + result.holdout_people, f"{100 * smallest_lift:g} points"
    if result.verdict == "not enough data":
        hinted = result.low is not None and result.high is not None and not result.low <= 0 <= result.high
        return (
            f"Verdict: not enough data. About {result.people_needed:,} people are needed "
            f"to see a lift of {wanted}; there are {people:,}."
        ) + (_EARLY if hinted else "")
    if result.verdict == "no clear effect":
        return f"Verdict: no clear effect, although {people:,} people would usually show a lift of {wanted}."
    return f"Verdict: contact {result.verdict} the {goal} rate, by {_points(result.lift).lstrip('+-')} points."


def _points(share: float | None) -> str:
    return MISSING if share is None else f"{100 * share:+.2f}"
