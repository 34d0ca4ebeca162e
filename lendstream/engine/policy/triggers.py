"""Which intervention rules fire, why, and what their messages carry."""

from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from lendstream.config import ServingConfig
from lendstream.config.policy import DropoffRiskRule, ReviewRule, StalledRule, UndrawnRule
from lendstream.engine.policy.assessment import Assessment, Assessor
from lendstream.engine.policy.contact import Content
from lendstream.engine.policy.scopes import DECISION, JourneyScope, Results, on_one_line
from lendstream.events.values import Value, lookup
from lendstream.history.typed_columns import read_or_none
from lendstream.models.bundle import Bundle
from lendstream.times import format_duration

# What a stalled rule that goes by risk says in place of a contact, when the risk cannot be estimated.
NO_ESTIMATE = "no estimate of who will come back"
_LONGEST_TEXT = 500

# A journey's `step`, `last_action`, scores and kept attributes.
JourneyValues = Mapping[str, Value]


class Firing(NamedTuple):
    rule: str
    reason: str
    content: Content
    obstacle: str | None = None
    """Why nobody is to be contacted, whatever the gate would say."""


class ApplicationFirings(NamedTuple):
    alerts: list[Firing]
    reminders: dict[str, Content]
    """By `undrawn` rule, for when the application has been approved and not drawn."""


class Triggers:
    """The rules, sorted by their trigger, and ready to run with the champion."""

    def __init__(self, bundle: Bundle, config: ServingConfig, assessor: Assessor) -> None:
        rules, self._assessor, self._journeys = config.policy.rules.items(), assessor, JourneyScope(bundle, config)
        self.dropoff_risk = {name: rule for name, rule in rules if isinstance(rule, DropoffRiskRule)}
        self.stalled = {name: rule for name, rule in rules if isinstance(rule, StalledRule)}
        self.undrawn = {name: rule for name, rule in rules if isinstance(rule, UndrawnRule)}
        self.review = {name: rule for name, rule in rules if isinstance(rule, ReviewRule)}
        self.least_dropoff_risk = min((rule.fires_from for rule in self.dropoff_risk.values()), default=2.0)
        self.journey_fields = self._journeys.fields_read

    def with_latest(self, kept: dict[str, Value] | None, attributes: Mapping[str, Value]) -> dict[str, Value] | None:
        """A journey's kept attributes after an action. `kept` is left as it is, since earlier actions refer to it."""
        sent = {name: value for name in self.journey_fields if (value := lookup(attributes, name)) is not None}
        return (kept or {}) | {name: _shortened(value) for name, value in sent.items()} if sent else kept

    def at_risk(self, step: int, p_dropoff: float, fired: Sequence[str]) -> list[str]:
        """The `dropoff_risk` rules that this score fires, if their `when` holds."""
        rules = self.dropoff_risk.items()
        return [
            name
            for name, rule in rules
            if name not in fired and step >= rule.from_step and p_dropoff >= rule.fires_from
        ]

    def on_risks(self, candidates: Sequence[tuple[str, JourneyValues]]) -> Iterator[Firing | None]:
        """Takes each rule that is `at_risk`, with its journey."""
        for (name, values), results in zip(candidates, self._evaluate("dropoff_risk", candidates), strict=True):
            rule, content = self.dropoff_risk[name], _of_journey(self.dropoff_risk[name].fields, values, "p_dropoff")
            reason = f"drop-off risk of {content.risk:.0%} after action {values['step']}"
            yield Firing(name, reason, content) if _holds(rule.when, results) else None

    def on_stalls(self, candidates: Sequence[tuple[str, JourneyValues]]) -> Iterator[Firing | None]:
        """Takes each `stalled` rule whose silence has passed, with its journey."""
        for (name, values), results in zip(candidates, self._evaluate("stalled", candidates), strict=True):
            rule, content = self.stalled[name], _of_journey(self.stalled[name].fields, values, "p_no_return")
            reason = f"silent for {format_duration(rule.silence_ms)} after action {values['step']}"
            if not _holds(rule.when, results):
                yield None
            elif rule.fires_from is None:
                yield Firing(name, reason, content)
            elif content.risk is None:
                yield Firing(name, reason, content, NO_ESTIMATE)
            else:
                reason += f", with a {content.risk:.0%} chance of not coming back"
                yield Firing(name, reason, content) if content.risk >= rule.fires_from else None

    def on_credit_scores(
        self, attributes: Sequence[Mapping[str, Value]], assessments: Sequence[Assessment]
    ) -> Iterator[ApplicationFirings]:
        expressions = self._assessor.scope.rules
        rows = list(map(self._assessor.row, attributes, assessments)) if expressions.checked else [{}] * len(attributes)
        for sent, assessment, row, results in zip(
            attributes, assessments, rows, expressions.evaluate(rows), strict=True
        ):
            alerts = [
                Firing(name, reason, Content(None, assessment.p_default, self._carried(rule.fields, sent, assessment)))
                for name, rule in self.review.items()
                if (reason := "; ".join(self._causes_for_review(rule, assessment, row, results)))
            ]
            reminders = {
                name: Content(
                    None, 1 - (assessment.p_draw or 0), self._carried(self.undrawn[name].fields, sent, assessment)
                )
                for name in self.unlikely_to_draw(assessment.p_draw)
                if _holds(self.undrawn[name].when, results)
            }
            yield ApplicationFirings(alerts, reminders)

    def unlikely_to_draw(self, p_draw: float | None) -> list[str]:
        return [name for name, rule in self.undrawn.items() if p_draw is not None and 1 - p_draw >= rule.fires_from]

    def _evaluate(self, trigger: str, candidates: Sequence[tuple[str, JourneyValues]]) -> list[Results]:
        expressions = self._journeys.rules[trigger]
        kinds = expressions.kinds.items()
        return expressions.evaluate(
            [{name: read_or_none(kind, values.get(name)) for name, kind in kinds} for _, values in candidates]
        )

    def _causes_for_review(
        self, rule: ReviewRule, assessment: Assessment, row: Mapping[str, Value], results: Results
    ) -> Iterator[str]:
        decision, p_default = assessment.decision if rule.referrals else None, assessment.p_default
        if decision == "decline" or (rule.when is not None and results.get(rule.when) is False):
            return
        if decision == "refer":
            yield f"referred: {assessment.rule}"
        elif rule.when is not None and rule.fires_from == 0:
            is_known = results.get(rule.when) is not None
            yield on_one_line(rule.when) if is_known else self._assessor.scope.rules.why_unknown(rule.when, row)
        elif decision is None and p_default is not None and p_default >= rule.fires_from:
            yield f"default risk of {p_default:.0%}"
        for feature, limit in rule.limits.items():
            if isinstance(value := assessment.features[feature], int | float) and value > limit:
                yield f"{feature} is {value:.15g}, above {limit:.15g}"

    def _carried(self, names: Sequence[str], sent: Mapping[str, Value], assessment: Assessment) -> dict[str, Value]:
        """A field is carried as it was sent. A term comes before a field of the same name, such as an amount."""
        if not names:
            return {}
        own = {name: getattr(assessment, name) for name in (*self._assessor.scope.scores, DECISION) if name in names}
        known = assessment.features | assessment.terms | own
        return {name: _shortened(known[name] if name in known else lookup(sent, name)) for name in names}


def _holds(when: str | None, results: Results) -> bool:
    return when is None or bool(results.get(when))


def _of_journey(names: Sequence[str], values: JourneyValues, score: str) -> Content:
    action, risk = values["last_action"], values[score]
    fields = {name: values.get(name) for name in names}
    return Content(action if isinstance(action, str) else None, risk if isinstance(risk, float) else None, fields)


def _shortened(value: Value) -> Value:
    return value[:_LONGEST_TEXT] if isinstance(value, str) else value
