"""Shows why an application got its score, and proves it by scoring the same inputs again."""

import json
import math
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field
from typing import Any

from lendstream._util.terminal import text_table
from lendstream.analysis.recorded import AuditTrail, versions_of
from lendstream.config import ServingConfig
from lendstream.engine.policy.assessment import Assessor, Case, FieldReading
from lendstream.errors import UserError
from lendstream.events.encoding import output_id
from lendstream.events.topics import CREDIT_SCORES
from lendstream.events.values import Value, comparable, fold, lookup
from lendstream.features.naming import describe
from lendstream.history.outputs import standing_scores
from lendstream.models.bundle import Bundle
from lendstream.models.credit.input_encoder import Input
from lendstream.times import format_time

# Another processor may round a network's sums differently.
_TOLERANCE = 1e-5
_JSON_FIELDS = ("targets", "features", "incomplete_features", "input_issues", "reasons", "terms")
_PROBABILITIES = ("p_approve", "p_draw", "p_default", "targets")
_POLICY_FIELDS = ("decision", "rule", "terms", "explored", "explore_share", "incomplete_features", "input_issues")
_TYPES_OF_KIND: dict[str, tuple[type, ...]] = {"number": (int, float), "text": (str,), "flag": (bool,)}
_UNKNOWN_CATEGORY = "(a category that the model does not know)"


@dataclass
class Explanation:
    """One score, its inputs, and what came of computing it again."""

    score: dict[str, Any]
    # Whether it is the score of the application's highest revision.
    standing: bool
    attributes: Mapping[str, Value]
    meanings: dict[str, str]
    # What the lender then decided, as a `FinalDecision`, if an outcome has said.
    final_decision: dict[str, Any] | None = None
    # Each field's name, its value as sent and as read, and its problem, if any.
    fields: list[dict[str, Value]] = field(default_factory=list)
    # The parts of the score that were computed again, and those of them that came out otherwise.
    recomputed: list[str] = field(default_factory=list)
    differences: dict[str, Any] = field(default_factory=dict)
    # What could not be computed again, and why.
    notes: list[str] = field(default_factory=list)

    def compare(self, again: Mapping[str, Any]) -> None:
        self.recomputed += again
        for name, value in again.items():
            pair = (value, self.score[name])
            if not _agree(*(map(_unworded, pair) if name == "reasons" else pair)):
                self.differences[name] = value


def explain(trail: AuditTrail, application_id: str) -> list[Explanation]:
    """One for each revision of the application, oldest first."""
    scores = trail.scores().filter(application_id=application_id).sort("time", "revision").collect()
    if scores.is_empty():
        raise UserError(f"found no credit score for application {application_id!r}. Has the recorder written it yet?")
    if (given := trail.given_config) and versions_of(given).isdisjoint(scores["policy"]):
        raise UserError(
            f"policy {scores['policy'][-1]} made the decision, but --config is policy {given.policy_version}."
        )
    # Of events that share an id, the first was scored.
    submissions = {
        output_id(CREDIT_SCORES, event.applicant_id, event.event_id): event.attributes or {}
        for event in reversed(trail.history.submissions(application_id))
    }
    standing = standing_scores(scores.lazy()).collect()["id"]
    explanations = []
    for score in scores.iter_rows(named=True):
        if (attributes := submissions.get(score["id"])) is None:
            raise UserError(f"found the score of {application_id!r}, but not the application. Add its --history.")
        score |= {name: json.loads(score[name]) for name in _JSON_FIELDS} | {"time": format_time(score["time"])}
        bundle = trail.bundles.get(score["bundle"])
        meanings = {name: describe(name, bundle.features) for name in bundle.features}
        recompute = _recompute_unchecked if score.pop("unchecked") else _recompute
        explanation = Explanation(score, score["id"] in standing, attributes, meanings)
        if explanation.standing and (final := trail.final_decision(score)):
            explanation.final_decision = final.model_dump(mode="json")
        recompute(explanation, bundle, trail.configs.get(score["policy"]))
        explanations.append(explanation)
    return explanations


def _recompute(explanation: Explanation, bundle: Bundle, config: ServingConfig | None) -> None:
    score, assessor = explanation.score, Assessor(bundle, config or ServingConfig())
    case = Case(explanation.attributes, score["features"], score["incomplete_features"], score["applicant_id"])
    (assessment,) = assessor.assess([case])
    left_out: tuple[str, ...] = ("features",) if config else ("features", *_POLICY_FIELDS)
    if not config and any(reason["effect"] == 0 for reason in score["reasons"]):
        # A knock-out's reason is the policy's.
        left_out += ("reasons",)
    explanation.compare({name: value for name, value in asdict(assessment).items() if name not in left_out})
    explanation.fields = [reading._asdict() for reading in assessor.read(explanation.attributes)]
    if config is None:
        explanation.notes.append(
            f"The decision and the input issues were not computed again: the history lacks policy {score['policy']}. "
            "Fields were read without its [fields] settings. Name its file with --config."
        )


def _recompute_unchecked(explanation: Explanation, bundle: Bundle, config: ServingConfig | None) -> None:
    """For a score of the first release, which read no value in another spelling and decided by other rules."""
    score, sent = explanation.score, explanation.attributes
    inputs = bundle.credit.inputs if bundle.credit else []
    fields = {item.name: _read_literally(item, sent) for item in inputs if item.source == "field"}
    features = {item.name: _read_literally(item, score["features"]) for item in inputs if item.source == "feature"}
    model_fields = set(map(fold, fields))
    explanation.fields = [
        FieldReading(name, value, fields.get(name) if fold(name) in model_fields else value, None)._asdict()
        for name, value in sorted(sent.items())
    ]
    if bundle.credit:
        (result,) = bundle.credit.score([fields], [features])
        explanation.compare({name: getattr(result, name) for name in _PROBABILITIES} | {"model": bundle.credit.name})
        pairs = (fields, sent), (features, score["features"])
        if all(value is values.get(name) for read, values in pairs for name, value in read.items()):
            explanation.compare({"reasons": result.reasons})
        else:
            explanation.notes.append(
                "The reasons cannot be computed again: an earlier release wrote them, for a value it could not read."
            )
    if config is None:
        explanation.notes.append(
            f"The decision was not computed again: the history lacks policy {score['policy']}. "
            "Name its file with --config."
        )
        return
    (today,) = Assessor(bundle, config).assess([Case(sent, score["features"], score["incomplete_features"])])
    if (today.decision, today.rule) == (score["decision"], score["rule"]):
        explanation.recomputed += ["decision", "rule"]
    else:
        explanation.notes.append(
            "The decision cannot be computed again: an earlier release made it, by rules that have since changed. "
            f"This release would give: {today.decision} ({_shown(today.rule)})."
        )


def _read_literally(item: Input, values: Mapping[str, Value]) -> Value:
    """Only the exact name and type count, and only a category's exact spelling."""
    if type(value := values.get(item.name)) not in _TYPES_OF_KIND[item.kind]:
        return None
    return _UNKNOWN_CATEGORY if item.kind == "text" and value not in item.categories else value


def _unworded(reasons: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """Wording may have been changed since, with the same bundle and policy."""
    return [{name: reason[name] for name in ("feature", "value", "effect")} for reason in reasons]


def _agree(again: Any, recorded: Any) -> bool:
    if isinstance(again, dict) and isinstance(recorded, dict):
        return again.keys() == recorded.keys() and all(_agree(again[name], recorded[name]) for name in again)
    if isinstance(again, list) and isinstance(recorded, list):
        return len(again) == len(recorded) and all(map(_agree, again, recorded))
    if isinstance(again, float) and isinstance(recorded, int | float):
        return math.isclose(again, recorded, abs_tol=_TOLERANCE)
    return bool(again == recorded)


def describe_explanations(explanations: Sequence[Explanation]) -> str:
    """Each revision in full and then, if there are several, a table of them."""
    parts = list(map(_describe, explanations))
    if len(explanations) > 1:
        rows = [
            (
                f"{each.score['revision']}{' (stands)' * each.standing}",
                each.score["time"],
                _changed_fields(before.attributes, each.attributes) if before else "",
                each.score["decision"] or "",
                _shown(each.score["p_default"]),
            )
            for before, each in zip([None, *explanations], explanations, strict=False)
        ]
        parts.append(text_table("Revisions", ("revision", "time", "changed fields", "decision", "p_default"), rows, 4))
    return "\n\n".join(parts)


def _changed_fields(before: Mapping[str, Value], after: Mapping[str, Value]) -> str:
    names = sorted({fold(name): name for name in (*before, *after)}.values())
    return ", ".join(
        _shown(name) for name in names if comparable(lookup(before, name)) != comparable(lookup(after, name))
    )


def _describe(explanation: Explanation) -> str:
    score = explanation.score
    lines = [
        f"Application {_shown(score['application_id'])} of {_shown(score['applicant_id'])}, at {score['time']}",
        f"Revision {score['revision']}, which {'stands' if explanation.standing else 'does not stand'}",
        f"Bundle {score['bundle']} ({score['model'] or 'no credit model'}), policy {score['policy']}",
        ", ".join(f"{name} {_shown(score[name])}" for name in ("p_approve", "p_draw", "p_default", "points")),
        *([f"Decision: {score['decision']} ({_shown(score['rule'])})"] if score["decision"] else []),
        *(f"Term {_shown(term)}: {_shown(value)}" for term, value in score["terms"].items()),
        *([_describe_final(explanation.final_decision)] if explanation.final_decision else []),
        *(f"Reason {rank}: {_shown(reason['text'])}" for rank, reason in enumerate(score["reasons"], 1)),
    ]
    fields = [
        (
            _shown(one["name"]),
            _literal(one["sent"], "nothing"),
            _literal(one["read"], "missing"),
            _shown(one["problem"] or ""),
        )
        for one in explanation.fields
    ]
    features = [
        (name, explanation.meanings[name], _shown(value) + " (incomplete)" * (name in score["incomplete_features"]))
        for name, value in score["features"].items()
    ]
    if explanation.differences:
        proof = "NOT REPRODUCED. The bundle gives: " + json.dumps(explanation.differences)
    else:
        proof = f"Reproduced from these inputs: {', '.join(explanation.recomputed) or 'nothing'}."
    tables = (
        text_table("Fields", ("name", "as sent", "as read", "issue"), fields, 4),
        text_table("Features", ("name", "meaning", "value"), features, 2),
    )
    return "\n\n".join(["\n".join(lines), *tables, "\n".join([proof, *explanation.notes])])


def _describe_final(final: Mapping[str, Any]) -> str:
    who = f" by {_shown(final['decided_by'])}" if final["decided_by"] else ""
    why = f" ({_shown(final['reason'])})" if final["reason"] else ""
    return f"Final decision: {final['outcome']}{who} at {final['time']}{why}{', an override' * final['override']}"


def _literal(value: Value, if_none: str) -> str:
    """Text is in quotes, which tells "720" from 720 and shows padding."""
    if isinstance(value, str):
        return json.dumps(value, ensure_ascii=not value.isprintable())
    return if_none if value is None else _shown(value)


def _shown(value: object) -> str:
    """Control characters in an applicant's text must not reach the terminal."""
    if isinstance(value, str) and value.isprintable():
        return value
    return f"{value:.10g}" if isinstance(value, float) else json.dumps(value)
