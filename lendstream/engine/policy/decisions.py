"""Turns a credit score into approve, refer or decline."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from lendstream.config.decisions import Cutoffs, Knockout, Terms
from lendstream.config.policy import Policy
from lendstream.engine.policy.gate import draw
from lendstream.engine.policy.scopes import SAFEST, ApplicationScope, Results, compared_kind, on_one_line
from lendstream.events.outputs import Decision
from lendstream.events.values import UnreadableError, Value, matches
from lendstream.history.typed_columns import READERS
from lendstream.models.input_checks import MISSING


class Finding(NamedTuple):
    """What one rule says of an application, and why."""

    decision: Decision
    rule: str
    is_doubt: bool = False
    """Whether it says that some input cannot be trusted, or that a result is unknown."""
    knockout: str | None = None
    """The name of the knock-out that applies."""
    terms: Mapping[str, Value] = {}
    explore_share: float | None = None


class Evidence(NamedTuple):
    """An application's fields or its features, as rules see them."""

    values: Mapping[str, Value]
    doubts: Mapping[str, str]
    """What is wrong with each one that the model or a rule reads and cannot trust, such as "not a number"."""
    spellings: Mapping[str, str]
    """The key in those two of a name that a rule may spell otherwise."""


class Facts(NamedTuple):
    """All that one application is decided on."""

    applicant_id: str | None
    p_default: float | None
    fields: Evidence
    features: Evidence
    is_empty: bool
    has_issues: bool
    """Whether any field has an input issue, even one that nothing reads."""
    row: Mapping[str, Value]
    """The values that expressions read."""


class Rulebook:
    """A policy's knock-outs, cut-offs or bands, and random cell, ready to run with one bundle."""

    def __init__(self, policy: Policy, scope: ApplicationScope) -> None:
        self._policy, self._bands, self._scope, self._expressions = policy, policy.named_bands, scope, scope.decisions

    def decide(self, applications: Sequence[Facts]) -> list[Finding | None]:
        """Each one's deciding finding, or None where the policy has nothing to say."""
        if not (self._policy.decides_by_score or self._policy.knockouts):
            return [None] * len(applications)
        return list(map(self._decide, applications, self._expressions.evaluate([each.row for each in applications])))

    def _decide(self, facts: Facts, results: Results) -> Finding | None:
        """A knock-out on sound input comes first, then any doubt, then the most severe finding."""
        findings = [
            finding
            for name, rule in self._policy.knockouts.items()
            if (finding := self._knock_out(name, rule, facts, results))
        ]
        if declined := next((finding for finding in findings if finding.decision == "decline"), None):
            return declined
        if facts.is_empty:
            return Finding("refer", "input: the application has no fields", is_doubt=True)
        findings += [_doubt("input", facts.fields.doubts)] if facts.fields.doubts else []
        findings += [_doubt("features", facts.features.doubts)] if facts.features.doubts else []
        if self._policy.decides_by_score and not any(finding.is_doubt for finding in findings):
            cutoffs = self._policy.cutoffs
            by_score = _cut_off(cutoffs, facts.p_default) if cutoffs else self._band(facts, results)
            if by_score.decision == "decline":
                return by_score if findings else self._explore(facts, results) or by_score
            findings.append(by_score)
        return next(iter(findings), None)

    def _knock_out(self, name: str, rule: Knockout, facts: Facts, results: Results) -> Finding | None:
        if rule.when is None:
            return _compare(name, rule, facts.features if rule.feature else facts.fields)
        if facts.is_empty:
            return None
        if facts.fields.doubts or facts.features.doubts:
            names, doubts = self._expressions.names_in(rule.when), {**facts.fields.doubts, **facts.features.doubts}
            if its_doubts := {read: doubts[read] for read in names if read in doubts}:
                return _doubt(name, its_doubts)
            if not self._scope.scores.isdisjoint(names):
                return None  # The score cannot be trusted, and the application is referred for that.
        if (applies := results.get(rule.when)) is None:
            return self._unknown(name, rule.when, facts)
        return Finding(rule.decision, f"{name}: {on_one_line(rule.when)}", knockout=name) if applies else None

    def _band(self, facts: Facts, results: Results) -> Finding:
        for name, band in self._bands.items():
            if band.when is not None and results.get(band.when) is None:
                return self._unknown(name, band.when, facts)
            if band.when is None or results[band.when]:
                finding = Finding(band.decision, f"{name}: {on_one_line(band.when or 'all others')}")
                return self._with_terms(finding, name, band.terms, facts, results)
        return Finding("refer", "bands: none matches")

    def _with_terms(self, finding: Finding, name: str, terms: Terms, facts: Facts, results: Results) -> Finding:
        for term, sql in terms.items():
            if results.get(sql) is None:
                return self._unknown(f"{name}, {term}", sql, facts)
        return finding._replace(terms={term: results[sql] for term, sql in terms.items()})

    def _unknown(self, subject: str, sql: str, facts: Facts) -> Finding:
        return Finding("refer", f"{subject}: {self._expressions.why_unknown(sql, facts.row)}", is_doubt=True)

    def _explore(self, facts: Facts, results: Results) -> Finding | None:
        """The approval of a declined application, if the random cell draws it. A person is always drawn or never."""
        cell, p_default = self._policy.explore, facts.p_default
        if cell is None or facts.applicant_id is None or p_default is None or facts.has_issues:
            return None
        if p_default >= cell.below or draw(cell.salt, "explore", facts.applicant_id) >= cell.share:
            return None
        if self._bands:
            # It was declined for its score only if the safest score would have had it approved.
            (if_safest,) = self._expressions.evaluate([{**facts.row, **SAFEST}])
            if self._band(facts, if_safest).decision != "approve":
                return None
        rule = f"explore: a random {100 * cell.share:g}% of declines with p_default below {cell.below:g}"
        approval = Finding("approve", rule, explore_share=cell.share)
        finding = self._with_terms(approval, "explore", self._policy.explored_terms, facts, results)
        return None if finding.is_doubt else finding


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


def _compare(name: str, rule: Knockout, evidence: Evidence) -> Finding | None:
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
            shown = choice if isinstance(choice, str | bool) else format(choice, ".15g")
            return Finding(rule.decision, f"{start} {shown}", knockout=name)
    if isinstance(value, str):
        return None
    if rule.below is not None and value < rule.below:
        return Finding(rule.decision, f"{start} below {rule.below:.15g}", knockout=name)
    if rule.above is not None and value > rule.above:
        return Finding(rule.decision, f"{start} above {rule.above:.15g}", knockout=name)
    return None


def _as_compared(rule: Knockout, value: Value) -> Value:
    """A value that the rule does not list must be of the kind that it compares: "maybe" does not pass [true]."""
    return value if any(matches(value, choice) for choice in rule.one_of) else READERS[compared_kind(rule)](value)
