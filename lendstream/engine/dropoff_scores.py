"""Scores a step's journey actions in one call to the drop-off model, and publishes them."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

from lendstream.engine.arrivals import LIVE, SILENT
from lendstream.engine.contacts import Contacts
from lendstream.engine.context import Context
from lendstream.engine.people import Journey
from lendstream.engine.policy.signals import Request
from lendstream.engine.ports import Record
from lendstream.events.decoding import Event
from lendstream.events.outputs import MAX_JOURNEY_STEPS
from lendstream.events.topics import DROPOFF_SCORES

if TYPE_CHECKING:
    from lendstream.models.dropoff.dropoff_scorer import DropoffScorer

# The journey, its memory before this batch, the step, the mode, the event and its record.
Action = tuple[Journey, bytes, int, int, Event, Record]


def score_actions(scorer: "DropoffScorer", actions: Sequence[Action]) -> list[float]:
    places: dict[int, int] = {}
    journeys: list[Journey] = []
    memories: list[bytes] = []
    for action in actions:
        if id(action[0]) not in places:
            places[id(action[0])] = len(journeys)
            journeys.append(action[0])
            memories.append(action[1])
    indices = [places[id(action[0])] for action in actions]
    memories, risks = scorer.score(memories, indices, [action[4] for action in actions])
    for journey, memory in zip(journeys, memories, strict=True):
        journey.memory = b"" if journey.submitted or journey.step >= MAX_JOURNEY_STEPS else memory
    return risks


def publish_risks(context: Context, contacts: Contacts, actions: Sequence[Action], risks: Sequence[float]) -> None:
    emit, triggers, tally = context.outputs.emit, context.triggers, context.outputs.result.tally
    issued, arrivals_ms = tally.scores["p_dropoff"], tally.arrivals_ms[DROPOFF_SCORES]
    least_risk = triggers.least_dropoff_risk
    for index, ((journey, _, step, mode, event, record), risk) in enumerate(zip(actions, risks, strict=True)):
        if mode == SILENT:
            continue
        fields = {"step": step, "action": event.action, "p_dropoff": risk}
        emit(DROPOFF_SCORES, (event.event_id,), event.applicant_id, journey.application_id, event.time, fields)
        issued.append(risk)
        arrivals_ms.append(record.timestamp)
        if risk >= least_risk:
            for name, reason in triggers.on_dropoff_score(step, risk, journey.fired):
                journey.fired += (name,)
                request = Request(event.time, event.time, journey.application_id, name, reason, mode != LIVE)
                contacts.signals.append((index, True, event.applicant_id, request))
