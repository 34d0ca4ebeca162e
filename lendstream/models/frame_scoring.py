"""Scores a frame of applications a column at a time, with the results that the worker gives one at a time."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import polars as pl

from lendstream.config.features import formula_fields, with_parts
from lendstream.errors import UserError
from lendstream.events.topics import APPLICATIONS
from lendstream.events.values import fold
from lendstream.history.typed_columns import attributes_of, columns_of, map_distinct, read_column, rows_of
from lendstream.models.credit.credit_scorer import CreditScorer
from lendstream.models.credit.description import SCORE_NAMES
from lendstream.models.credit.input_encoder import Input
from lendstream.models.frames import Applications
from lendstream.models.input_checks import InputChecker

if TYPE_CHECKING:
    from lendstream.models.bundle import Bundle

ISSUES = pl.List(pl.Struct({"field": pl.String, "problem": pl.String}))
REASONS = pl.List(pl.Struct({"feature": pl.String, "code": pl.String, "text": pl.String, "effect": pl.Float64}))
# Keeps the encoded values in the processor's cache.
_BLOCK_ROWS = 4096


def score_frame(bundle: "Bundle", frame: Any, reasons: bool) -> Any:
    """See `Bundle.score`."""
    if (credit := bundle.credit) is None:
        raise UserError(f"bundle {bundle.version} has no credit model, so it cannot score applications.")
    applications = Applications(frame, bundle.features)
    applications.require(bundle.model_fields, bundle.model_features)
    known = [*bundle.profile.fields, *bundle.model_fields]
    fields = applications.fields(bundle.missing.get(APPLICATIONS, {}), known)
    features = applications.features(bundle.model_features, fields)
    inputs = {
        item.column: _as_input(item, features[item.name] if item.source == "feature" else columns_of(fields, item.name))
        for item in credit.inputs
    }
    columns = _scores(credit, pl.DataFrame(inputs))
    problems = _problems(InputChecker(bundle.profile, bundle.model_fields), fields)
    issues = [[{"field": name, "problem": problem} for name, problem in each.items()] for each in problems.values()]
    # Most rows have no issue, and share the first of these lists.
    places = np.zeros(applications.height, np.int64)
    places[list(problems)] = np.arange(1, len(problems) + 1)
    columns["input_issues"] = pl.Series([[], *issues], dtype=ISSUES).gather(places)
    if reasons:
        untrusted = [_with_expressions(problems.get(row, {}), bundle) for row in range(applications.height)]
        results = credit.score(attributes_of(fields), rows_of(features, applications.height), untrusted)
        columns["reasons"] = reasons_column([result.reasons for result in results])
    return applications.answer(pl.DataFrame(columns))


def reasons_column(reasons: Sequence[Sequence[Mapping[str, Any]]]) -> pl.Series:
    """Without each reason's `value`, which may be of any kind, and is in the frame."""
    keys = ("feature", "code", "text", "effect")
    return pl.Series([[{key: each.get(key) for key in keys} for each in row] for row in reasons], dtype=REASONS)


def _as_input(item: Input, sent: Sequence[pl.Series]) -> pl.Series:
    """The input's column as a training set would hold it."""
    if item.kind != "text" or item.special:
        return read_column(sent, "number" if item.special else item.kind).values
    parts = [map_distinct(part, item.reader(), pl.String()) for part in sent]
    return pl.select(pl.coalesce(*parts)).to_series()


def _scores(credit: CreditScorer, inputs: pl.DataFrame) -> dict[str, pl.Series]:
    values = credit.encoder.values_of_table(inputs)
    blocks = [credit.log_odds(values[start : start + _BLOCK_ROWS]) for start in range(0, len(values), _BLOCK_ROWS)]
    log_odds = np.concatenate(blocks) if blocks else np.empty((0, len(credit.targets)), np.float32)
    targets = dict(zip(credit.targets, map(pl.Series, credit.probabilities(log_odds).T), strict=True))
    stages, absent = credit.description.stages, pl.Series(dtype=pl.Float64).clear(len(inputs))
    columns = {name: targets[stages[stage][-1]] if stage in stages else absent for stage, name in SCORE_NAMES.items()}
    columns["points"] = pl.Series(credit.points(log_odds)) if credit.default_target else absent
    return columns | {f"p_{name}": column for name, column in targets.items()}


def _problems(checker: InputChecker, fields: pl.DataFrame) -> dict[int, dict[str, str]]:
    """The problems of each row that has any."""
    rows = np.flatnonzero(checker.suspects(fields))
    checked = map(checker.check, attributes_of(fields[rows]) if fields.width else [{}] * len(rows))
    return {row: each.problems for row, each in zip(rows.tolist(), checked, strict=True) if each.problems}


def _with_expressions(fields: Mapping[str, str], bundle: "Bundle") -> list[str]:
    """These fields, and the features that are computed from one of them."""
    folded = set(map(fold, fields))
    features = bundle.model_features if fields else {}
    spoilt = (name for name in features if folded & {*map(fold, formula_fields(with_parts([name], features)))})
    return [*fields, *spoilt]
