"""Scores and decides as the worker would, with no Kafka: on a frame, or on a whole history."""

from collections import Counter
from dataclasses import dataclass
from pathlib import Path

import polars as pl

from lendstream.api.arguments import (
    ConfigLike,
    HistoryLike,
    PathLike,
    as_config,
    as_history,
    output_folder,
)
from lendstream.config.fields import missing_codes
from lendstream.engine.policy.assessment import Assessor, Case
from lendstream.engine.policy.checks import check_config
from lendstream.events import topics
from lendstream.events.values import merge_codes
from lendstream.features.derived import UTC_TIME
from lendstream.history.outputs import scan_outputs
from lendstream.history.typed_columns import attributes_of, rows_of
from lendstream.models.bundle import Bundle, as_bundle
from lendstream.models.frame_scoring import ISSUES, reasons_column
from lendstream.models.frames import Applications, Frame
from lendstream.simulator.local_replay import replay_in_process

_ASSESSED = {
    **dict.fromkeys(["p_approve", "p_draw", "p_default", "points"], pl.Float64()),
    **dict.fromkeys(["decision", "rule"], pl.String()),
    "explored": pl.Boolean(),
    "input_issues": ISSUES,
}


def assess(frame: Frame, bundle: Bundle | PathLike, config: ConfigLike) -> Frame:
    """Decides a frame's applications under a config's policy, row by row, with the worker's own code.

    The frame needs all of the bundle's velocity features. The result is as `Bundle.score`'s with reasons, and also
    has `decision`, `rule`, `explored`, and a column `terms.NAME` for each term that a band set.

    >>> policy = {"policy": {"cutoffs": {"approve_below": 0.1, "decline_from": 0.2}}}
    >>> decided = ls.assess(ls.training_table("history"), "bundle", policy)
    >>> sorted(decided["decision"].unique())
    ['approve', 'decline', 'refer']
    """
    model: Bundle = as_bundle(bundle)
    settings = as_config(config)
    check_config(model, settings)
    assessor: Assessor = Assessor(model, settings)
    applications = Applications(frame, model.features)
    applications.require([*model.model_fields, *assessor.scope.fields_read], model.features)
    codes = merge_codes(model.missing, missing_codes(settings.fields)).get(topics.APPLICATIONS, {})
    fields = applications.fields(codes, assessor.scope.profile.fields)
    features = rows_of(applications.features(model.features, fields), applications.height)
    people = applications.texts("applicant_id")
    cases = [
        Case(attributes, values, applicant_id=None if people is None else people[row])
        for row, (attributes, values) in enumerate(zip(attributes_of(fields), features, strict=True))
    ]
    found = assessor.assess(cases)
    columns = {name: pl.Series([getattr(each, name) for each in found], dtype=kind) for name, kind in _ASSESSED.items()}
    columns["reasons"] = reasons_column([each.reasons for each in found])
    for term in dict.fromkeys(term for each in found for term in each.terms):
        columns[f"terms.{term}"] = pl.Series([each.terms.get(term) for each in found], strict=False)
    result: Frame = applications.answer(pl.DataFrame(columns))
    return result


@dataclass(frozen=True)
class Replay:
    """A replay's outputs, in a folder with a JSON Lines file for each topic."""

    path: Path
    counts: Counter[str]
    """How many records each topic has."""

    def table(self, topic: str = topics.CREDIT_SCORES) -> pl.DataFrame:
        """A topic's records, in time order. Objects and lists are JSON text."""
        records = scan_outputs(topic, [self.path / f"{topic}.jsonl"])
        return records.sort("time", "id").with_columns(pl.col("time").cast(UTC_TIME)).collect()


def replay(
    history: HistoryLike,
    bundle: Bundle | PathLike,
    config: ConfigLike = None,
    *,
    out: PathLike | None = None,
    overwrite: bool = False,
) -> Replay:
    """Runs the worker's engine over a history, in this process. Without `out`, the outputs are temporary.

    >>> outputs = ls.replay("history", "bundle")
    >>> outputs.table("credit-scores").select("application_id", "p_default").shape
    (..., 2)
    """
    model, settings, folder = as_bundle(bundle), as_config(config), output_folder(out, "replay")
    return Replay(folder, replay_in_process(as_history(history), model, settings, folder, overwrite))
