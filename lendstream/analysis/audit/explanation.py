"""Shows why an application got its score, and proves it by scoring the same inputs again."""

import json
import math
from collections.abc import Iterator
from dataclasses import asdict, dataclass
from typing import Any

from lendstream._util.terminal import text_table
from lendstream.analysis.audit.scores import all_scores
from lendstream.analysis.audit.shelf import Shelf
from lendstream.config import ServingConfig
from lendstream.config.policy import Policy
from lendstream.engine.credit_scores import Values
from lendstream.engine.policy.assessment import Assessor, Case
from lendstream.errors import UserError
from lendstream.events.encoding import output_id
from lendstream.events.topics import CREDIT_SCORES
from lendstream.features.naming import describe
from lendstream.history.reader import History
from lendstream.times import format_time

# Another processor may round a network's sums differently.
_TOLERANCE = 1e-5


@dataclass(frozen=True)
class Explanation:
    score: dict[str, Any]
    attributes: Values
    meanings: dict[str, str]
    # The fields that were computed again, and those of them that came out otherwise.
    recomputed: list[str]
    differences: dict[str, Any]


def explain(history: History, shelf: Shelf, application_id: str, policy: Policy | None) -> list[Explanation]:
    """One for each time that the application was submitted."""
    scores = all_scores(history).filter(application_id=application_id).sort("time").collect()
    if scores.is_empty():
        raise UserError(f"found no credit score for application {application_id!r}. Has the recorder written it yet?")
    submissions = dict(_submissions(history, application_id))
    explanations = []
    for score in scores.iter_rows(named=True):
        if (attributes := submissions.get(score["id"])) is None:
            raise UserError(f"found the score of {application_id!r}, but not the application. Add its --history.")
        score |= {name: json.loads(score[name]) for name in ("targets", "features", "incomplete_features", "reasons")}
        score["time"] = format_time(score["time"])
        bundle = shelf.bundle(score["bundle"])
        case = Case(attributes, score["features"], score["incomplete_features"])
        again = asdict(Assessor(bundle, ServingConfig(policy=policy or Policy())).assess([case])[0])
        for name in ("features", "incomplete_features", "input_issues", *(() if policy else ("decision", "rule"))):
            del again[name]
        if policy is not None and policy.version != score["policy"]:
            raise UserError(f"policy {score['policy']} made the decision, but --config is policy {policy.version}.")
        differences = {name: value for name, value in again.items() if not _agree(value, score[name])}
        meanings = {name: describe(name, bundle.features) for name in bundle.features}
        explanations.append(Explanation(score, attributes, meanings, list(again), differences))
    return explanations


def _submissions(history: History, application_id: str) -> Iterator[tuple[str, Values]]:
    """The id of each one's score, and its attributes. Of repeats, the first comes last."""
    for event in reversed(history.submissions(application_id)):
        attributes = {name: value for name, value in (event.attributes or {}).items() if value is not None}
        yield output_id(CREDIT_SCORES, event.applicant_id, event.event_id), attributes


def _agree(again: Any, recorded: Any) -> bool:
    if isinstance(again, dict) and isinstance(recorded, dict):
        return again.keys() == recorded.keys() and all(_agree(again[name], recorded[name]) for name in again)
    if isinstance(again, list) and isinstance(recorded, list):
        return len(again) == len(recorded) and all(map(_agree, again, recorded))
    if isinstance(again, float) and isinstance(recorded, int | float):
        return math.isclose(again, recorded, abs_tol=_TOLERANCE)
    return bool(again == recorded)


def describe_explanation(explanation: Explanation) -> str:
    score = explanation.score
    lines = [
        f"Application {_shown(score['application_id'])} of {_shown(score['applicant_id'])}, at {score['time']}",
        f"Bundle {score['bundle']} ({score['model'] or 'no credit model'}), policy {score['policy']}",
        ", ".join(f"{name} {_shown(score[name])}" for name in ("p_approve", "p_draw", "p_default")),
        *([f"Decision: {score['decision']} ({_shown(score['rule'])})"] if score["decision"] else []),
        *(f"Reason {rank}: {_shown(reason['text'])}" for rank, reason in enumerate(score["reasons"], 1)),
    ]
    fields = [(_shown(name), _shown(value)) for name, value in sorted(explanation.attributes.items())]
    features = [
        (name, explanation.meanings[name], _shown(value) + " (incomplete)" * (name in score["incomplete_features"]))
        for name, value in score["features"].items()
    ]
    if explanation.differences:
        proof = "NOT REPRODUCED. The bundle gives: " + json.dumps(explanation.differences)
    else:
        proof = f"Reproduced from these inputs: {', '.join(explanation.recomputed)}."
    tables = (
        text_table("Fields", ("name", "value"), fields),
        text_table("Features", ("name", "meaning", "value"), features, 2),
    )
    return "\n\n".join(["\n".join(lines), *tables, proof])


def _shown(value: object) -> str:
    """Control characters in an applicant's text must not reach the terminal."""
    if isinstance(value, str) and value.isprintable():
        return value
    return f"{value:.10g}" if isinstance(value, float) else json.dumps(value)
