"""The scoring stage: one call to each model for all partitions, and then each partition's scores as outputs."""

from collections.abc import Sequence

from lendstream.engine.outputs import Emitter
from lendstream.engine.plan import Plan, Scorer
from lendstream.engine.policy.assessment import Assessment
from lendstream.engine.policy.contact import Request
from lendstream.engine.stages.batches import Action, Notice, Scored
from lendstream.engine.state.records import Journey, Pending
from lendstream.events import CreditScore, DropoffScore
from lendstream.events.control import LIVE, SILENT
from lendstream.events.encoding import output_id, output_struct
from lendstream.events.outputs import MAX_JOURNEY_STEPS
from lendstream.events.topics import CREDIT_SCORES, DROPOFF_SCORES
from lendstream.times import format_time

_CreditScore, _DropoffScore = output_struct(CreditScore), output_struct(DropoffScore)


def score_actions(plan: Plan, batches: Sequence[tuple[Emitter, list[Action]]]) -> list[list[Notice]]:
    """Publishes each partition's drop-off scores, and returns the contacts that they ask for."""
    actions = [action for _, batch in batches for action in batch]
    if not actions or (model := plan.champion.bundle.dropoff) is None:
        return [[] for _ in batches]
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
    remaining = iter(risks)
    return [_publish_risks(plan, out, list(zip(batch, remaining, strict=False))) for out, batch in batches]


def _publish_risks(plan: Plan, out: Emitter, scored: list[tuple[Action, float]]) -> list[Notice]:
    notices: list[Notice] = []
    if not scored:
        return notices
    triggers, bundle, policy = plan.triggers, plan.champion.bundle.version, plan.policy_version
    issued, arrivals_ms = out.result.tally.scores["p_dropoff"], out.result.tally.arrivals_ms[DROPOFF_SCORES]
    for position, (action, risk) in enumerate(scored):
        arrival, journey = action.arrival, action.journey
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
            for rule, reason in triggers.on_dropoff_score(action.step, risk, journey.fired):
                journey.fired += (rule,)
                request = Request(
                    event.time, event.time, journey.application_id, rule, reason, arrival.mode is not LIVE
                )
                notices.append(Notice(position, event.applicant_id, request))
    return notices


def score_applications(plan: Plan, batches: Sequence[tuple[Emitter, list[Pending]]]) -> list[list[Scored]]:
    """Publishes each partition's credit scores, and the challenger's. Returns the champion's."""
    applications = [pending for _, batch in batches for pending in batch]
    results: list[list[Scored]] = [[] for _ in batches]
    for scorer in plan.scorers if applications else ():
        assessments = iter(scorer.assessor.assess(scorer.cases(applications)))
        for (out, batch), scored in zip(batches, results, strict=True):
            for pending, assessment in zip(batch, assessments, strict=False):
                _publish_credit(plan, scorer, out, pending, assessment)
                if scorer is plan.champion:
                    _count(out, pending, assessment)
                    scored.append(Scored(pending, assessment))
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
