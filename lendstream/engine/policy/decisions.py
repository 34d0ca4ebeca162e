"""Turns a credit score into approve, refer or decline."""

from collections.abc import Mapping

from lendstream.config.policy import Knockout, Policy
from lendstream.events import AttributeValue

Values = Mapping[str, AttributeValue]

TIMED_OUT = "a feature did not arrive in time"
_SEVERITY = ("decline", "refer", "approve")


def decide(
    policy: Policy, p_default: float | None, attributes: Values, features: Values, timed_out: bool
) -> tuple[str | None, str | None]:
    """The decision and the rule behind it. What cannot be checked is referred, never approved."""
    findings = [
        finding for name, rule in policy.knockouts.items() if (finding := _knock_out(name, rule, attributes, features))
    ]
    if (cutoffs := policy.cutoffs) is not None:
        if p_default is None:
            findings.append(("refer", "no default model"))
        elif p_default >= cutoffs.decline_from:
            findings.append(("decline", f"decline_from: p_default is {cutoffs.decline_from:g} or more"))
        elif p_default >= cutoffs.approve_below:
            findings.append(("refer", f"approve_below: p_default is {cutoffs.approve_below:g} or more"))
        elif timed_out:
            findings.append(("refer", TIMED_OUT))
        else:
            findings.append(("approve", f"approve_below: p_default is below {cutoffs.approve_below:g}"))
    elif policy.knockouts and timed_out:
        findings.append(("refer", TIMED_OUT))
    return min(findings, key=lambda finding: _SEVERITY.index(finding[0]), default=(None, None))


def _knock_out(name: str, rule: Knockout, attributes: Values, features: Values) -> tuple[str, str] | None:
    subject = rule.feature or rule.attribute or ""
    value = (features if rule.feature else attributes).get(subject)
    if value is None:
        # A null feature is an empty window, which is an answer. A missing attribute is not.
        return None if rule.feature else ("refer", f"{name}: {subject} is missing")
    if any(value == listed and isinstance(value, bool) == isinstance(listed, bool) for listed in rule.one_of):
        return (
            rule.decision,
            f"{name}: {subject} is {value if isinstance(value, str | bool) else format(value, '.15g')}",
        )
    if rule.below is None and rule.above is None:
        return None
    if isinstance(value, str | bool):
        return "refer", f"{name}: {subject} is not a number"
    if rule.below is not None and value < rule.below:
        return rule.decision, f"{name}: {subject} is below {rule.below:.15g}"
    if rule.above is not None and value > rule.above:
        return rule.decision, f"{name}: {subject} is above {rule.above:.15g}"
    return None
