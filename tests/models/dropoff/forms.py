"""Small histories of a form in which errors, slow steps, large amounts and phones make people leave."""

import numpy as np
import polars as pl

from lendstream.events.decoding import Event
from lendstream.history.reader import History
from lendstream.history.writer import write_history
from lendstream.times import DAY_MS, HOUR_MS

START_MS = 1_700_000_000_000


def form_journeys(count, seed=0, pages=("name", "income", "bank")):
    """Each journey's events and whether it dropped off. Attributes come with the first action only."""
    random = np.random.default_rng(seed)
    journeys = []
    for index in range(count):
        struggling, slow, large, phone = random.random(4) < 0.4
        dropped = random.random() < 1 / (1 + np.exp(4.5 - 2.2 * (int(struggling) + slow + large + phone)))
        time_ms, events = START_MS + index * HOUR_MS, []
        attributes = {
            "amount": float(random.uniform(100, 900) + 5000 * large),
            "device": "phone" if phone else "desktop",
            "gender": "f" if dropped else "m",
            "session": f"s{index}",
        }
        for step in range(35 if index % 25 == 0 else random.integers(3, 8)):
            action = "error" if struggling and random.random() < 0.6 else pages[step % len(pages)]
            time_ms += int(random.uniform(1000, 5000) * (30 if slow else 1))
            events.append(Event(time_ms, f"e{index}-{step}", f"u{index}", attributes, f"a{index}", action))
            attributes = None
        journeys.append((events, bool(dropped)))
    return journeys


def history_of(folder, journeys, interventions=()):
    """`interventions` are pairs of a journey's events and a status."""

    def row(event, **fields):
        ids = {"applicant_id": event.applicant_id, "application_id": event.application_id}
        return ids | {"time": event.time} | fields

    rows = {
        "activity": [
            row(event, event_id=event.event_id, action=event.action, attributes=event.attributes)
            for events, _ in journeys
            for event in events
        ],
        "applications": [
            row(events[-1], event_id=f"submit-{events[-1].event_id}", time=events[-1].time + 1000)
            for events, dropped in journeys
            if not dropped
        ],
        "interventions": [
            row(events[0], id=events[0].event_id, status=status, trigger="stalled") for events, status in interventions
        ],
    }
    tables = {topic: pl.DataFrame(found, infer_schema_length=None) for topic, found in rows.items() if found}
    write_history(folder, tables, complete_until_ms=START_MS + 400 * DAY_MS)
    return History.open(folder)


def score_journeys(scorer, journeys, memories=None):
    """All the journeys' events in one batch."""
    owners = [index for index, events in enumerate(journeys) for _ in events]
    return scorer.score(memories or [b""] * len(journeys), owners, [event for events in journeys for event in events])
