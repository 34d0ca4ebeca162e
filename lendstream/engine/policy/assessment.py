"""Checks, scores and decides applications. The engine, `explain` and whatever else decides all go through this."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from lendstream.config import ServingConfig
from lendstream.config.features import APPLICANT, FeatureSet, Formula, formula_fields, velocities, with_parts
from lendstream.config.fields import missing_codes
from lendstream.engine.policy.decisions import Evidence, Facts, Finding, Rulebook
from lendstream.engine.policy.knockout_reasons import KnockoutReasons
from lendstream.engine.policy.scopes import DECISION, ApplicationScope
from lendstream.events.inputs import INPUT_SCHEMAS
from lendstream.events.outputs import Decision
from lendstream.events.topics import APPLICATIONS
from lendstream.events.values import MissingCodes, Value, as_identifier, comparable, lookup, merge_codes
from lendstream.models.bundle import Bundle
from lendstream.models.credit.credit_scorer import CreditResult
from lendstream.models.input_checks import CheckedFields, InputChecker


class Case(NamedTuple):
    """One application to assess."""

    attributes: Mapping[str, Value]
    """As they were sent."""
    features: dict[str, Value]
    incomplete: Collection[str] = ()
    """The names of all its incomplete features, whether anything reads them or not."""
    applicant_id: str | None = None
    """Without it, the random cell approves nobody."""


@dataclass(slots=True)
class Assessment:
    """The fields of a `CreditScore` that the bundle and the config decide, as plain JSON values."""

    p_approve: float | None
    p_draw: float | None
    p_default: float | None
    points: float | None
    targets: dict[str, float]
    features: dict[str, Value]
    incomplete_features: list[str]
    input_issues: list[dict[str, str]]
    reasons: list[dict[str, Any]]
    model: str | None
    decision: Decision | None
    rule: str | None
    terms: dict[str, Value]
    explored: bool
    explore_share: float | None


class FieldReading(NamedTuple):
    """One field as it was sent and as it was read. `read` is None if it is missing or unreadable."""

    name: str
    sent: Value
    read: Value
    problem: str | None


class Assessor:
    """Assesses applications with one bundle under one config. Build it once: that is the slow part."""

    def __init__(self, bundle: Bundle, config: ServingConfig) -> None:
        self._credit, words = bundle.credit, config.credit
        if self._credit and (words.reason_labels or words.reason_texts):
            self._credit = self._credit.reworded(words)
        self._knockout_reasons = KnockoutReasons(config.policy.knockouts, bundle.features, [bundle.reason_words, words])
        codes = merge_codes(bundle.missing, missing_codes(config.fields))
        self.missing = {topic: MissingCodes(codes.get(topic, {})) for topic in INPUT_SCHEMAS}
        self._codes = self.missing[APPLICATIONS] or None

        self.scope = scope = ApplicationScope(bundle, config)
        self._rulebook = Rulebook(config.policy, scope)
        model_fields = bundle.model_fields
        self._checker = InputChecker(scope.profile, model_fields, scope.named_values)
        name_of = self._checker.name_of
        # The profile's spelling of each field that a rule reads, by the rule's own spelling.
        self._rule_fields = {name: name_of(name) for name in scope.fields_read}
        self._read_fields = {*map(name_of, model_fields), *self._rule_fields.values()}

        used, inputs = scope.features_read, bundle.credit.inputs if bundle.credit else ()
        self._read_features = {*(item.name for item in inputs if item.source == "feature"), *used}
        self._listed_features = self._read_features if bundle.credit else bundle.features.keys()
        # Only a challenger can lack a feature that a rule reads.
        self._absent_features = dict.fromkeys(sorted(used - bundle.features.keys()), "not in this bundle")
        self._features_by: dict[str, list[str]] = {}
        for name in filter(self._listed_features.__contains__, bundle.features):
            for entity in sorted(_entities(name, bundle.features)):
                self._features_by.setdefault(name_of(entity), []).append(name)
        self._read_entities = {field for field, names in self._features_by.items() if self._read_features & {*names}}
        # The fields that each read expression is computed from. An expression may have a value when a part is null.
        parts = {name: with_parts([name], bundle.features) for name in bundle.features}
        self._formula_fields = {
            name: list(map(name_of, formula_fields(parts[name])))
            for name in filter(self._listed_features.__contains__, bundle.features)
            if any(isinstance(part, Formula) for part in parts[name].values())
        }

    def assess(self, cases: Sequence[Case]) -> list[Assessment]:
        attributes = [self._without_codes(case.attributes) for case in cases]
        cases = list(map(self._narrowed, cases, attributes))
        checked = list(map(self._checker.check, attributes))
        doubts = list(map(self._feature_doubts, cases, checked))
        if self._credit is None:
            scores = [CreditResult(None, None, None, {}, []) for _ in cases]
        else:
            untrusted = [[*fields.problems, *features] for fields, features in zip(checked, doubts, strict=True)]
            scores = self._credit.score(attributes, [case.features for case in cases], untrusted)
        facts = list(map(self._facts, cases, checked, doubts, scores))
        return list(map(self._assessment, cases, checked, scores, facts, self._rulebook.decide(facts)))

    def read(self, attributes: Mapping[str, Value]) -> list[FieldReading]:
        """Each field that was sent, and each absent one that is an issue, in order of name."""
        present = self._without_codes(attributes)
        checked = self._checker.check(present)
        readings, absent = [], dict(checked.problems)
        for name, sent in attributes.items():
            known = self._checker.name_of(name)
            read = checked.values.get(known) if self._checker.knows(name) else comparable(present.get(name))
            readings.append(FieldReading(name, sent, read, checked.problems.get(known)))
            absent.pop(known, None)
        readings += [FieldReading(name, None, None, problem) for name, problem in absent.items()]
        return sorted(readings, key=lambda reading: reading.name)

    def row(self, attributes: Mapping[str, Value], assessment: Assessment) -> dict[str, Value]:
        """The values that an intervention rule's expression reads. One that cannot be trusted is null."""
        checked = self._checker.check(self._without_codes(attributes))
        row = self.scope.row(checked.values, assessment.features, assessment) | {DECISION: assessment.decision}
        return row | dict.fromkeys((*checked.problems, *assessment.incomplete_features))

    def _without_codes(self, attributes: Mapping[str, Value]) -> Mapping[str, Value]:
        return attributes if self._codes is None else self._codes.drop(attributes)

    def _narrowed(self, case: Case, attributes: Mapping[str, Value]) -> Case:
        """The case with only the incomplete features that matter.

        A feature by a device is null for an application that names none, however much of its window is held.
        """
        if not case.incomplete:
            return case
        unnamed = (field for field in self._features_by if as_identifier(lookup(attributes, field)) is None)
        null = {name for field in unnamed for name in self._features_by[field]} - self._formula_fields.keys()
        return case._replace(
            incomplete=[name for name in case.incomplete if name in self._listed_features and name not in null]
        )

    def _feature_doubts(self, case: Case, checked: CheckedFields) -> dict[str, str]:
        if not (case.incomplete or checked.problems):
            return self._absent_features
        doubts = {name: "incomplete" for name in case.incomplete if name in self._read_features}
        for field in sorted(self._read_entities.intersection(checked.unreadable)) if checked.unreadable else ():
            doubts |= dict.fromkeys(self._features_by[field], f"by {field}, which cannot be read")
        for name in filter(self._read_features.__contains__, self._formula_fields) if checked.problems else ():
            for field in filter(checked.problems.__contains__, self._formula_fields[name]):
                doubts.setdefault(name, f"computed from {field}, which is {checked.problems[field]}")
        return doubts | self._absent_features

    def _field_evidence(self, checked: CheckedFields) -> Evidence:
        doubts = {
            name: problem
            for name, problem in checked.problems.items()
            if name in self._read_fields or (name in self._read_entities and name in checked.unreadable)
        }
        return Evidence(checked.values, doubts, self._rule_fields)

    def _facts(self, case: Case, checked: CheckedFields, doubts: dict[str, str], score: CreditResult) -> Facts:
        return Facts(
            applicant_id=case.applicant_id,
            p_default=score.p_default,
            fields=self._field_evidence(checked),
            features=Evidence(case.features, doubts, {}),
            is_empty=checked.is_empty,
            has_issues=bool(checked.problems),
            row=self.scope.row(checked.values, case.features, score),
        )

    def _assessment(
        self, case: Case, checked: CheckedFields, score: CreditResult, facts: Facts, finding: Finding | None
    ) -> Assessment:
        return Assessment(
            p_approve=score.p_approve,
            p_draw=score.p_draw,
            p_default=score.p_default,
            points=score.points,
            targets=score.targets,
            features=case.features,
            incomplete_features=list(case.incomplete),
            input_issues=[{"field": name, "problem": problem} for name, problem in checked.problems.items()],
            reasons=self._knockout_reasons.lead(score.reasons, finding, facts),
            model=self._credit.name if self._credit else None,
            decision=finding.decision if finding else None,
            rule=finding.rule if finding else None,
            terms=dict(finding.terms) if finding else {},
            explored=bool(finding and finding.explore_share),
            explore_share=finding.explore_share if finding else None,
        )


def _entities(name: str, features: FeatureSet) -> set[str]:
    """The application's fields that a feature is `by`."""
    return {part.by for part in velocities(with_parts([name], features)).values()} - {APPLICANT}
