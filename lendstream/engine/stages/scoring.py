"""The scoring stage: one call to each model for all partitions, and then each partition's scores as outputs."""

from collections.abc import Sequence
from itertools import islice
from typing import NamedTuple

from lendstream.engine.outputs import Emitter
from lendstream.engine.plan import Plan, Scorer
from lendstream.engine.policy.assessment import Assessment
from lendstream.engine.policy.contact import Request
from lendstream.engine.stages.batches import Action, Applied, Notice, Scored
from lendstream.engine.state.records import Journey, Pending
from lendstream.events import CreditScore, DropoffScore
from lendstream.events.control import LIVE, SILENT
from lendstream.events.encoding import output_id, output_struct
from lendstream.events.outputs import MAX_JOURNEY_STEPS
from lendstream.events.topics import CREDIT_SCORES, DROPOFF_SCORES
from lendstream.events.values import Value
from lendstream.times import format_time

_CreditScore, _DropoffScore = output_struct(CreditScore), output_struct(DropoffScore)


def score_actions(plan: Plan, batches: Sequence[tuple[Emitter, Applied]]) -> list[list[Notice]]:
    """Publishes each partition's drop-off scores, and settles its stalls. Returns the contacts that scores ask for."""
    risks = iter(_dropoff_risks(plan, [action for _, work in batches for action in work.actions]))
    requests = []
    for out, work in batches:
        scored = list(zip(work.actions, risks, strict=False))
        if work.stalls:
            _settle_stalls(plan, work, scored)
        requests.append(_requests_for(plan, _publish_risks(plan, out, scored)) if scored else [])
    return requests


def _dropoff_risks(plan: Plan, actions: list[Action]) -> list[float]:
    if not actions or (model := plan.champion.bundle.dropoff) is None:
        return []
    places: dict[int, int] = {}
    journeys: list[Journey] = []
    memories: list[bytes] = []
    for action in actions:
        if id(action.journey) not in places:
            places[id(action.journey)] = len(journeys)
            journeys.append(action.journey)
            memories.append(action.memory)
    indices = [places[id(action.journey)] for action in actions]
    memories, risks = model.score(memories, indices, [action.arrival.event for action in actions])
    for journey, memory in zip(journeys, memories, strict=True):
        journey.memory = b"" if journey.submitted or journey.step >= MAX_JOURNEY_STEPS else memory
    return risks


class _AtRisk(NamedTuple):
    """An action whose score reaches a rule's threshold."""

    position: int
    action: Action
    risk: float
    rule: str


def _publish_risks(plan: Plan, out: Emitter, scored: list[tuple[Action, float]]) -> list[_AtRisk]:
    at_risk: list[_AtRisk] = []
    triggers, bundle, policy = plan.triggers, plan.champion.bundle.version, plan.policy_version
    issued, arrivals_ms = out.result.tally.scores["p_dropoff"], out.result.tally.arrivals_ms[DROPOFF_SCORES]
    for position, (action, risk) in enumerate(scored):
        arrival, journey = action.arrival, action.journey
        journey.p_dropoff = risk
        if arrival.mode is SILENT:
            continue
        event = arrival.event
        score = _DropoffScore(
            id=output_id(DROPOFF_SCORES, event.applicant_id, event.event_id),
            applicant_id=event.applicant_id,
            application_id=journey.application_id,
            time=format_time(event.time),
            bundle=bundle,
            policy=policy,
            step=action.step,
            action=event.action,
            p_dropoff=risk,
        )
        out.emit(DROPOFF_SCORES, score)
        issued.append(risk)
        arrivals_ms.append(arrival.record.timestamp)
        if risk >= triggers.least_dropoff_risk and action.is_timely:
            rules = triggers.at_risk(action.step, risk, journey.fired)
            at_risk += [_AtRisk(position, action, risk, rule) for rule in rules]
    return at_risk


def _requests_for(plan: Plan, at_risk: list[_AtRisk]) -> list[Notice]:
    candidates = [
        (each.rule, _values(each.action.fields, each.action.step, each.action.arrival.event.action, each.risk))
        for each in at_risk
    ]
    notices = []
    for each, firing in zip(at_risk, plan.triggers.on_risks(candidates), strict=True):
        journey, arrival = each.action.journey, each.action.arrival
        if firing and firing.rule not in journey.fired:
            journey.fired += (firing.rule,)
            time_ms, is_replayed = arrival.event.time, arrival.mode is not LIVE
            request = Request(
                time_ms, time_ms, journey.application_id, firing.rule, firing.reason, is_replayed, firing.content
            )
            notices.append(Notice(each.position, arrival.event.applicant_id, request))
    return notices


def _settle_stalls(plan: Plan, work: Applied, scored: list[tuple[Action, float]]) -> None:
    """Completes the request of each stall whose rule fires, and withdraws the others."""
    stalled = {id(stall.journey) for stall in work.stalls}
    risks = {(id(action.journey), action.step): risk for action, risk in scored if id(action.journey) in stalled}
    silences = []
    for stall in work.stalls:
        last_scored = id(stall.journey), min(stall.silence.step, MAX_JOURNEY_STEPS)
        silences.append(stall.silence._replace(p_dropoff=risks.get(last_scored, stall.silence.p_dropoff)))
    model = plan.champion.bundle.returns
    estimates = model.score(silences) if model else [None] * len(silences)
    candidates = []
    for stall, silence, estimate in zip(work.stalls, silences, estimates, strict=True):
        values = _values(stall.fields, silence.step, silence.last_action or None, silence.p_dropoff)
        # A journey that has been silent since before an upgrade has no summary to go by.
        candidates.append((stall.request.rule, values | {"p_no_return": estimate if silence.last_action else None}))
    withdrawn = set()
    for stall, firing in zip(work.stalls, plan.triggers.on_stalls(candidates), strict=True):
        if firing and firing.rule not in stall.journey.fired:
            stall.journey.fired += (firing.rule,)
            stall.request.reason, stall.request.content = firing.reason, firing.content
            stall.request.obstacle = firing.obstacle
        else:
            withdrawn.add(id(stall.request))
    work.notices = [notice for notice in work.notices if id(notice.signal) not in withdrawn]


def _values(
    fields: dict[str, Value] | None, step: int, action: str | None, p_dropoff: float | None
) -> dict[str, Value]:
    return {**(fields or {}), "step": step, "last_action": action, "p_dropoff": p_dropoff}


def score_applications(plan: Plan, batches: Sequence[tuple[Emitter, list[Pending]]]) -> list[list[Scored]]:
    """Publishes each partition's credit scores, and the challenger's. Returns the champion's."""
    applications = [pending for _, batch in batches for pending in batch]
    results: list[list[Scored]] = [[] for _ in batches]
    for scorer in plan.scorers if applications else ():
        assessments = scorer.assessor.assess(scorer.cases(applications))
        outs = (out for out, batch in batches for _ in batch)
        for out, pending, assessment in zip(outs, applications, assessments, strict=True):
            _publish_credit(plan, scorer, out, pending, assessment)
            if scorer is plan.champion:
                _count(out, pending, assessment)
        if scorer is plan.champion:
            firings = plan.triggers.on_credit_scores([pending.attributes for pending in applications], assessments)
            scored = map(Scored, applications, assessments, firings)
            results = [list(islice(scored, len(batch))) for _, batch in batches]
    return results


def _publish_credit(plan: Plan, scorer: Scorer, out: Emitter, pending: Pending, assessment: Assessment) -> None:
    score = _CreditScore(
        id=output_id(scorer.topic, pending.applicant_id, pending.event_id),
        applicant_id=pending.applicant_id,
        application_id=pending.application_id,
        time=format_time(pending.time_ms),
        bundle=scorer.bundle.version,
        policy=plan.policy_version,
        revision=pending.revision,
        **{name: getattr(assessment, name) for name in Assessment.__dataclass_fields__},
    )
    out.emit(scorer.topic, score)


def _count(out: Emitter, pending: Pending, assessment: Assessment) -> None:
    tally = out.result.tally
    tally.arrivals_ms[CREDIT_SCORES].append(pending.arrived_ms)
    for name in "p_approve", "p_draw", "p_default":
        if (probability := getattr(assessment, name)) is not None:
            tally.scores[name].append(probability)
    for issue in assessment.input_issues:
        tally.input_issues[issue["field"]] += 1
    if assessment.decision:
        tally.decisions[assessment.decision] += 1
