"""Puts the knock-out that declined an application first among its reasons, as Regulation B's commentary asks."""

from collections.abc import Sequence
from typing import Any

from lendstream.config.credit import ReasonSettings
from lendstream.config.decisions import Knockout
from lendstream.config.features import FeatureSet
from lendstream.engine.policy.decisions import Facts, Finding
from lendstream.events.values import Value
from lendstream.features.naming import describe
from lendstream.models.credit.encoding_kernels import MOST_REASONS
from lendstream.models.credit.reason_writer import sentence


class KnockoutReasons:
    """A knock-out's code is its name. Of `settings`, a later one overrides an earlier one."""

    def __init__(self, rules: dict[str, Knockout], features: FeatureSet, settings: Sequence[ReasonSettings]) -> None:
        self._rules, self._texts = rules, {}
        for name, rule in rules.items():
            subject = rule.attribute or rule.feature or ""
            label = describe(subject, features) if rule.feature in features else subject.replace("_", " ")
            text = None
            for each in settings:
                label, text = each.reason_label(subject) or label, each.reason_text(name) or text
            self._texts[name] = text or sentence(_words(name, rule, label))

    def lead(self, reasons: list[dict[str, Any]], finding: Finding | None, facts: Facts) -> list[dict[str, Any]]:
        """The model's reasons, after the knock-out's if one declined."""
        if finding is None or finding.knockout is None or finding.decision != "decline":
            return reasons
        name, rule = finding.knockout, self._rules[finding.knockout]
        subject, evidence = rule.attribute or rule.feature or name, facts.features if rule.feature else facts.fields
        value: Value = None if rule.when else evidence.values.get(evidence.spellings.get(subject, subject))
        first = {"feature": subject, "text": self._texts[name], "value": value, "effect": 0.0, "code": name}
        return [first, *(reason for reason in reasons if reason["feature"] != subject)][:MOST_REASONS]


def _words(name: str, rule: Knockout, label: str) -> str:
    if rule.when is not None:
        return f"the application does not meet a lending requirement: {name.replace('_', ' ')}"
    if rule.one_of or (rule.below is not None and rule.above is not None):
        return f"{label} is outside our lending requirements"
    if rule.below is not None:
        return f"{label} is below our minimum of {rule.below:,.15g}"
    return f"{label} is above our maximum of {rule.above:,.15g}"
