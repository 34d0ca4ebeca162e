"""Scores a frame of applications a column at a time, with the results that the worker gives one at a time."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import polars as pl

from lendstream.config.features import formula_fields, with_parts
from lendstream.errors import UserError
from lendstream.events.topics import APPLICATIONS
from lendstream.events.values import fold
from lendstream.history.typed_columns import attributes_of, columns_of, map_distinct, read_column
from lendstream.models.credit.credit_scorer import CreditScorer, Explained
from lendstream.models.credit.description import SCORE_NAMES
from lendstream.models.credit.encoding_kernels import Floats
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
    table = pl.DataFrame(inputs)
    values = credit.encoder.values_of_table(table)
    problems = _problems(InputChecker(bundle.profile, bundle.model_fields), fields)
    blocks = [slice(start, start + _BLOCK_ROWS) for start in range(0, len(values), _BLOCK_ROWS)]
    if reasons:
        barred = credit.barred(len(values), ((row, _with_expressions(each, bundle)) for row, each in problems.items()))
        explained = [credit.explain(values[block], barred[block]) for block in blocks]
        columns = _scores(credit, [each.log_odds for each in explained])
    else:
        columns = _scores(credit, [credit.log_odds(values[block]) for block in blocks])
    issues = [[{"field": name, "problem": problem} for name, problem in each.items()] for each in problems.values()]
    # Most rows have no issue, and share the first of these lists.
    places = np.zeros(applications.height, np.int64)
    places[list(problems)] = np.arange(1, len(problems) + 1)
    columns["input_issues"] = pl.Series([[], *issues], dtype=ISSUES).gather(places)
    if reasons:
        parts = [_reasons(credit, table[block], each) for block, each in zip(blocks, explained, strict=True)]
        columns["reasons"] = pl.concat([pl.Series(dtype=REASONS), *parts])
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


def _reasons(credit: CreditScorer, table: pl.DataFrame, explained: Explained) -> pl.Series:
    """The column that `reasons_column` would give, with each distinct value worded once."""
    parts = [pl.DataFrame(schema={"row": pl.Int64, "place": pl.Int64, "reason": REASONS.inner})]
    for index in np.unique(explained.inputs[explained.inputs >= 0]):
        (rows, places), writer = np.nonzero(explained.inputs == index), credit.writers[index]
        values = credit.inputs[index].read(table).gather(rows).to_list()
        phrases = {value: writer.write(value) for value in values}
        codes, texts = zip(*map(phrases.__getitem__, values), strict=True)
        columns = {"feature": writer.name, "code": codes, "text": texts, "effect": explained.effects[rows, places]}
        parts.append(pl.DataFrame({"row": rows, "place": places, "reason": pl.DataFrame(columns).to_struct()}))
    found = pl.concat(parts).sort("row", "place").group_by("row", maintain_order=True).agg("reason")["reason"]
    has_any = (explained.inputs >= 0).any(axis=1)
    return pl.concat([pl.Series([[]], dtype=REASONS), found]).gather(has_any.cumsum() * has_any)


def _scores(credit: CreditScorer, blocks: list[Floats]) -> dict[str, pl.Series]:
    log_odds = np.concatenate(blocks) if blocks else np.empty((0, len(credit.targets)), np.float32)
    targets = dict(zip(credit.targets, map(pl.Series, credit.probabilities(log_odds).T), strict=True))
    stages, absent = credit.description.stages, pl.Series(dtype=pl.Float64).clear(len(log_odds))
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
