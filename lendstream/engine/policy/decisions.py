"""Turns a credit score into approve, refer or decline."""

from collections.abc import Mapping
from typing import Literal, NamedTuple

from lendstream.config.policy import Cutoffs, Knockout, Policy
from lendstream.events.values import UnreadableError, Value, matches
from lendstream.history.columns import Kind
from lendstream.history.typed_columns import READERS
from lendstream.models.input_checks import MISSING, kind_of_value

Decision = Literal["approve", "refer", "decline"]


class Finding(NamedTuple):
    """What one rule says of an application, and why."""

    decision: Decision
    rule: str
    is_doubt: bool = False
    """Whether it says that some input cannot be trusted."""


class Evidence(NamedTuple):
    """An application's fields or its features, as rules see them."""

    values: Mapping[str, Value]
    doubts: Mapping[str, str]
    """What is wrong with each one that the model or a rule reads and cannot trust, such as "not a number"."""
    spellings: Mapping[str, str]
    """The key in those two of a name that a rule may spell otherwise."""


def decide(
    policy: Policy, p_default: float | None, fields: Evidence, features: Evidence, is_empty: bool
) -> Finding | None:
    """The finding that decides. A knock-out on sound input comes first, then any doubt, then the most severe."""
    if policy.cutoffs is None and not policy.knockouts:
        return None
    findings = [
        finding
        for name, rule in policy.knockouts.items()
        if (finding := _knock_out(name, rule, features if rule.feature else fields))
    ]
    if declined := next((finding for finding in findings if finding.decision == "decline"), None):
        return declined
    if is_empty:
        return Finding("refer", "input: the application has no fields", is_doubt=True)
    findings += [_doubt("input", fields.doubts)] if fields.doubts else []
    findings += [_doubt("features", features.doubts)] if features.doubts else []
    if policy.cutoffs is not None and not any(finding.is_doubt for finding in findings):
        by_score = _cut_off(policy.cutoffs, p_default)
        if by_score.decision == "decline" or not findings:
            return by_score
    return next(iter(findings), None)


def _doubt(heading: str, doubts: Mapping[str, str]) -> Finding:
    name, problem = next(iter(doubts.items()))
    others = f" (and {len(doubts) - 1} more)" if len(doubts) > 1 else ""
    return Finding("refer", f"{heading}: {name} is {problem}{others}", is_doubt=True)


def _cut_off(cutoffs: Cutoffs, p_default: float | None) -> Finding:
    if p_default is None:
        return Finding("refer", "no default model")
    if p_default >= cutoffs.decline_from:
        return Finding("decline", f"decline_from: p_default is {cutoffs.decline_from:g} or more")
    if p_default >= cutoffs.approve_below:
        return Finding("refer", f"approve_below: p_default is {cutoffs.approve_below:g} or more")
    return Finding("approve", f"approve_below: p_default is below {cutoffs.approve_below:g}")


def _knock_out(name: str, rule: Knockout, evidence: Evidence) -> Finding | None:
    subject = rule.feature or rule.attribute or ""
    key, start = evidence.spellings.get(subject, subject), f"{name}: {subject} is"
    if doubt := evidence.doubts.get(key):
        return Finding("refer", f"{start} {doubt}", is_doubt=True)
    try:
        value = _as_compared(rule, evidence.values.get(key))
    except UnreadableError as error:
        return Finding("refer", f"{start} {error}", is_doubt=True)
    if value is None:
        # A null feature is an empty window, which is an answer. A missing attribute is not.
        return None if rule.feature else Finding("refer", f"{start} {MISSING}")
    for choice in rule.one_of:
        if matches(value, choice):
            return Finding(
                rule.decision, f"{start} {choice if isinstance(choice, str | bool) else format(choice, '.15g')}"
            )
    if isinstance(value, str):
        return None
    if rule.below is not None and value < rule.below:
        return Finding(rule.decision, f"{start} below {rule.below:.15g}")
    if rule.above is not None and value > rule.above:
        return Finding(rule.decision, f"{start} above {rule.above:.15g}")
    return None


def _as_compared(rule: Knockout, value: Value) -> Value:
    """A value that the rule does not list must be of the kind that it compares: "maybe" does not pass [true]."""
    return value if any(matches(value, choice) for choice in rule.one_of) else READERS[compared_kind(rule)](value)


def compared_kind(rule: Knockout) -> Kind:
    if rule.below is not None or rule.above is not None:
        return "number"
    kinds = set(map(kind_of_value, rule.one_of))
    return "text" if "text" in kinds else "number" if "number" in kinds else "flag"
