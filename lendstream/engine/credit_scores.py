"""Scores a step's applications in one call to the credit model, and publishes them."""

from collections.abc import Sequence
from typing import Any

from lendstream.config.features import velocities
from lendstream.engine.applications import Pending
from lendstream.engine.arrivals import LIVE
from lendstream.engine.contacts import Contacts
from lendstream.engine.context import Context
from lendstream.engine.plan import Plan
from lendstream.engine.policy.decisions import decide
from lendstream.engine.policy.signals import Request
from lendstream.events import AttributeValue
from lendstream.events.topics import CREDIT_SCORES, SHADOW_SCORES
from lendstream.models.bundle import Bundle

Values = dict[str, AttributeValue]
_PROBABILITIES = "p_approve", "p_draw", "p_default"


def credit_fields(bundle: Bundle, attributes: list[Values], features: list[Values]) -> list[dict[str, Any]]:
    """The part of each `CreditScore` that the bundle alone decides. Features never wait for a model."""
    if bundle.credit is None:
        unscored: dict[str, Any] = dict.fromkeys((*_PROBABILITIES, "model")) | {"targets": {}, "reasons": []}
        return [{**unscored, "features": values} for values in features]
    return [
        {
            "p_approve": result.p_approve,
            "p_draw": result.p_draw,
            "p_default": result.p_default,
            "targets": result.targets,
            "features": values,
            "reasons": result.reasons,
            "model": bundle.credit.name,
        }
        for values, result in zip(features, bundle.credit.score(attributes, features), strict=True)
    ]


def publish_credit(plan: Plan, batch: Sequence[tuple[Context, Contacts, Pending]]) -> None:
    for topic, bundle in (CREDIT_SCORES, plan.bundle), (SHADOW_SCORES, plan.challenger):
        if bundle is None:
            continue
        attributes = [pending.attributes for _, _, pending in batch]
        features = [plan.features_of(bundle, pending.values) for _, _, pending in batch]
        for (context, contacts, pending), fields in zip(
            batch, credit_fields(bundle, attributes, features), strict=True
        ):
            _publish(context, topic, bundle, pending, fields)
            if topic == CREDIT_SCORES:
                _act(context, contacts, pending, fields)


def _publish(context: Context, topic: str, bundle: Bundle, pending: Pending, fields: dict[str, Any]) -> None:
    coverage = context.roster.coverage[bundle.version]
    fields["bundle"] = bundle.version
    fields["incomplete_features"] = coverage.incomplete(
        pending.time_ms, context.progress.covered_from_ms, pending.unanswered
    )
    timed_out = (
        any(feature.by in pending.unanswered for feature in velocities(bundle.features).values())
        if pending.unanswered
        else False
    )
    decision, rule = decide(
        context.config.policy, fields["p_default"], pending.attributes, fields["features"], timed_out
    )
    if decision is not None:
        fields["decision"], fields["rule"] = decision, rule
    context.outputs.emit(
        topic, (pending.event_id,), pending.applicant_id, pending.application_id, pending.time_ms, fields
    )


def _act(context: Context, contacts: Contacts, pending: Pending, fields: dict[str, Any]) -> None:
    tally = context.outputs.result.tally
    tally.arrivals_ms[CREDIT_SCORES].append(pending.arrived_ms)
    for name in _PROBABILITIES:
        if fields[name] is not None:
            tally.scores[name].append(fields[name])
    contacts.scored.append((pending.applicant_id, pending.event_id, fields["p_draw"]))
    for name, reason in context.triggers.on_credit_score(fields["p_default"], fields["features"]):
        request = Request(pending.time_ms, pending.time_ms, pending.application_id, name, reason, pending.mode != LIVE)
        contacts.gate.alert_staff(pending.applicant_id, request, pending.event_id)
