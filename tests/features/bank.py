"""A small bank's history in which default follows recent cash withdrawals, or follows nothing."""

import math
import random

from lendstream.times import DAY_MS
from tests.features.cases import START_MS, as_history

ACTIONS = ["purchase", "purchase", "login", "deposit", "cash\nout"]


def bank_history(folder, loans=500, *, shuffled=False):
    chance, pairs, risks = random.Random(3), [], []
    for number in range(loans):
        applied_ms, person, withdrawn = START_MS + number * 3_600_000, {"applicant_id": f"u{number}"}, 0
        for step in range(chance.randint(10, 30)):
            action, age_ms, amount = chance.choice(ACTIONS), chance.randrange(1, 80 * DAY_MS), chance.randint(5, 200)
            attributes = {"amount": amount, "shop": chance.choice("abc"), "gender": chance.choice("fm")}
            event = {"event_id": f"e{step}", "time": applied_ms - age_ms, "action": action, "attributes": attributes}
            pairs.append(("activity", person | event))
            withdrawn += amount * (action == "cash\nout" and age_ms <= 30 * DAY_MS)
        attributes = {"income": chance.randint(1, 9), "device_id": f"d{min(number, loans - 10)}"}
        application = {"event_id": "a", "application_id": f"a{number}", "time": applied_ms, "attributes": attributes}
        pairs.append(("applications", person | application))
        risks.append(1 / (1 + math.exp(3.5 - withdrawn / 80)))
    if shuffled:
        chance.shuffle(risks)
    for number, risk in enumerate(risks):
        outcome = "overdue" if chance.random() < risk else "repaid"
        loan = {"applicant_id": f"u{number}", "application_id": f"a{number}", "event_id": "o", "outcome": outcome}
        time_ms = START_MS + number * 3_600_000 + DAY_MS
        pairs.append(("outcomes", loan | {"time": time_ms}))
        # What follows an application gives its outcome away, and must never be seen.
        if outcome == "overdue":
            pairs.append(("activity", loan | {"event_id": "leak", "time": time_ms - DAY_MS, "action": "collection"}))
    return as_history(folder, pairs)
