"""What twenty rules with expressions add to the assessment of a lone application, with no model."""

import statistics
import time

from lendstream.config import Config
from lendstream.engine.policy.assessment import Assessor, Case
from lendstream.models.bundle import Bundle

FIELDS = {"amount": 1500, "term_months": 12, "income": 2400, "bureau_score": 660, "inquiries": 1, "channel": "direct"}
RULES = (
    "amount / term_months > 0.{n}9 * income AND channel <> 'retailer'",
    "bureau_score < 40{n} OR inquiries > 1{n}",
    "channel IN ('retailer', 'marketplace') AND amount > 5{n}00",
    "LEAST(amount, 3 * income) > 9{n}00",
)


def median_ms(policy: dict) -> float:
    fields = {name: {"kind": "text" if isinstance(value, str) else "number"} for name, value in FIELDS.items()}
    assessor = Assessor(Bundle("rules", {}), Config.model_validate({"fields": fields, "policy": policy}))
    durations = []
    for _ in range(2000):
        began = time.perf_counter()
        assessor.assess([Case(FIELDS, {})])
        durations.append(time.perf_counter() - began)
    return 1000 * statistics.median(durations)


if __name__ == "__main__":
    rules = [rule.format(n=n) for n in range(1, 6) for rule in RULES]
    knockouts = {f"rule_{at}": {"when": when} for at, when in enumerate(rules)}
    print(f"{len(rules)} rules add {median_ms({'knockouts': knockouts}) - median_ms({}):.2f} ms")
