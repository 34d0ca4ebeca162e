"""Scores a step's applications in one call to the credit model, and publishes them."""

from collections.abc import Sequence
from dataclasses import asdict
from typing import Any

from lendstream.engine.applications import Pending
from lendstream.engine.arrivals import LIVE
from lendstream.engine.contacts import Contacts
from lendstream.engine.context import Context
from lendstream.engine.plan import Plan
from lendstream.engine.policy.assessment import Assessor, Case
from lendstream.engine.policy.signals import Request
from lendstream.events import AttributeValue
from lendstream.events.topics import CREDIT_SCORES, SHADOW_SCORES

Values = dict[str, AttributeValue]
_PROBABILITIES = "p_approve", "p_draw", "p_default"


def publish_credit(plan: Plan, batch: Sequence[tuple[Context, Contacts, Pending]]) -> None:
    for topic, bundle in (CREDIT_SCORES, plan.bundle), (SHADOW_SCORES, plan.challenger):
        if bundle is None or not batch:
            continue
        cases = [
            Case(
                pending.attributes,
                plan.features_of(bundle, pending.values),
                context.roster.coverage[bundle.version].incomplete(
                    pending.time_ms, context.progress.covered_from_ms, pending.unanswered
                ),
            )
            for context, _, pending in batch
        ]
        assessments = Assessor(bundle, batch[0][0].config).assess(cases)
        for (context, contacts, pending), assessment in zip(batch, assessments, strict=True):
            fields = asdict(assessment) | {"bundle": bundle.version}
            if assessment.decision is None:
                del fields["decision"], fields["rule"]
            context.outputs.emit(
                topic, (pending.event_id,), pending.applicant_id, pending.application_id, pending.time_ms, fields
            )
            if topic == CREDIT_SCORES:
                _act(context, contacts, pending, fields)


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
