"""Ratios and expressions: the features that are computed from other features, and from the application itself.

Training and frames compute them a column at a time, and the worker a step's applications at a time, with equal results.
"""

import math
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import NamedTuple

import numpy as np
import polars as pl

from lendstream.config.features import TIME, FeatureSet, Formula, Ratio, derived_in_rounds, parts_of
from lendstream.errors import UserError
from lendstream.events.values import Value, as_category, lookup
from lendstream.expressions import Evaluator, Expression, ExpressionError
from lendstream.history.columns import KIND_TYPES, Kind
from lendstream.history.typed_columns import map_distinct, read_column, read_or_none

UTC_TIME = pl.Datetime("ms", "UTC")


def divide(numerator: Value, denominator: Value) -> float | None:
    """Null unless both parts and the quotient are numbers. A `first` or a `last` may give a number as text."""
    top, bottom = read_or_none("number", numerator), read_or_none("number", denominator)
    if top is None or not bottom:
        return None
    quotient = float(top) / float(bottom) + 0.0
    return quotient if math.isfinite(quotient) else None


def divide_columns(numerator: np.ndarray, denominator: np.ndarray) -> np.ndarray:
    """`divide` for whole columns of numbers, with NaN for null."""
    with np.errstate(all="ignore"):
        quotient = numerator / denominator + 0.0
    return np.where(np.isfinite(quotient), quotient, np.nan)


def compiled(name: str, sql: str, kinds: Mapping[str, Kind]) -> Expression:
    """A feature's expression, checked against the names that it may read."""
    try:
        expression = Expression(sql, {**{read: KIND_TYPES[kind] for read, kind in kinds.items()}, TIME: UTC_TIME})
    except ExpressionError as error:
        raise UserError(f"features.{name}: {error}") from None
    if expression.type == pl.String:
        raise UserError(f"features.{name}: expected a number, or true or false, but the expression gives text.")
    return expression


class Application(NamedTuple):
    """What one application's derived features are computed from."""

    attributes: Mapping[str, Value]
    """As they were sent, but without missing codes."""
    time_ms: int
    values: Mapping[str, Value]
    """Its velocity features. One that is absent is null."""


class _Round(NamedTuple):
    ratios: dict[str, Ratio]
    formulas: list[str]
    # What the formulas read, but for the time.
    kinds: dict[str, Kind]
    evaluator: Evaluator


class DerivedFeatures:
    """Computes a set's ratios and expressions. Each expression must have its `kinds`, as in a bundle."""

    def __init__(self, features: FeatureSet) -> None:
        self._features, self._rounds, self._parts = features, list[_Round](), dict[str, list[str]]()
        for names in derived_in_rounds(features):
            ratios = {name: each for name in names if isinstance(each := features[name], Ratio)}
            formulas = {name: each for name in names if isinstance(each := features[name], Formula)}
            kinds = {read: kind for formula in formulas.values() for read, kind in formula.kinds.items()}
            evaluator = Evaluator([compiled(name, each.expression, each.kinds) for name, each in formulas.items()])
            self._rounds.append(_Round(ratios, list(formulas), kinds, evaluator))
            self._parts |= {name: parts_of(name, features) for name in names}

    def on_rows(self, applications: Sequence[Application]) -> list[dict[str, Value]]:
        """Every feature of each application, in the order of the set."""
        rows = [{name: each.values.get(name) for name in self._features} for each in applications]
        for ratios, formulas, kinds, evaluator in self._rounds:
            for name, ratio in ratios.items():
                numerator, denominator = ratio.ratio
                for row in rows:
                    row[name] = divide(row[numerator], row[denominator])
            if formulas:
                given = [
                    {
                        name: read_or_none(kind, row[name] if name in row else lookup(each.attributes, name))
                        for name, kind in kinds.items()
                    }
                    | {TIME: each.time_ms}
                    for row, each in zip(rows, applications, strict=True)
                ]
                for row, results in zip(rows, evaluator.on_rows(given), strict=True):
                    row.update(zip(formulas, (None if each is None else float(each) for each in results), strict=True))
        return rows

    def on_columns(self, sent: Callable[[str], Sequence[pl.Series]], height: int) -> dict[str, pl.Series]:
        """The derived features. `sent` gives a velocity feature, a field or the time, as a column for each kind."""
        found: dict[str, pl.Series] = {}

        def read(name: str, kind: Kind) -> pl.Series:
            values = read_column([found[name]] if name in found else sent(name), kind).values
            return map_distinct(values, as_category, pl.String()) if kind == "text" else values.cast(KIND_TYPES[kind])

        for ratios, formulas, kinds, evaluator in self._rounds:
            for name, ratio in ratios.items():
                numerator, denominator = (read(part, "number").to_numpy() for part in ratio.ratio)
                found[name] = pl.Series(divide_columns(numerator, denominator), nan_to_null=True)
            if formulas:
                given = {name: read(name, kind) for name, kind in kinds.items()}
                if TIME in evaluator.types:
                    given[TIME] = sent(TIME)[0].cast(UTC_TIME)
                results = evaluator.on_frame(pl.DataFrame(given or None, height=height)).cast(pl.Float64)
                found.update(zip(formulas, results, strict=True))
        return found

    def incomplete(self, velocities: Collection[str]) -> list[str]:
        """These velocity features and all that is computed from them, in the order of the set."""
        lacking = set(velocities)
        for name, parts in self._parts.items():
            if not lacking.isdisjoint(parts):
                lacking.add(name)
        return [name for name in self._features if name in lacking]
