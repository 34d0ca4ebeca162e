"""Splits applications into groups by one field, and shows results by segment."""

import numpy as np
import polars as pl
from numpy.typing import NDArray

from lendstream.config.credit import CreditSettings
from lendstream.events.values import fold
from lendstream.models.credit.evaluation import Evaluation
from lendstream.models.credit.input_encoder import column_name
from lendstream.models.credit.training_set import TrainingSet
from lendstream.models.reference import common_values
from lendstream.reports import Section, tables
from lendstream.reports.page import Block
from lendstream.reports.tables import ranged, ranged_percent
from lendstream.stats import auc_estimate, rate_estimate

Groups = dict[str, NDArray[np.bool_]]
"""Which rows are in each group, by its name."""

LEAST_GROUP_ROWS = 20
MISSING, OTHERS = "(missing)", "(all others)"
# A number with more values than this is an amount, and not a code.
_MOST_CODES = 30
_DEFAULT_SEGMENTS, _MOST_SEGMENT_VALUES = 3, 8


def groups_of(column: pl.Series) -> Groups:
    """A group for each value that enough rows have, or for each quarter of a number that takes many values."""
    if column.dtype.is_numeric() and column.n_unique() > _MOST_CODES:
        numbers = column.to_numpy()
        bands = np.searchsorted(np.nanquantile(numbers, [0.25, 0.5, 0.75]), numbers)
        members = [(bands == band) & ~np.isnan(numbers) for band in range(4)]
        groups = {f"{numbers[rows].min():g} to {numbers[rows].max():g}": rows for rows in members if rows.any()}
    else:
        groups = {
            f"{value:g}" if isinstance(value, float) else str(value): column.eq_missing(value).to_numpy()
            for value in sorted(common_values(column, len(column), LEAST_GROUP_ROWS))
        }
    groups[MISSING] = column.is_null().to_numpy()
    groups[OTHERS] = ~np.any(list(groups.values()), axis=0)
    return {group: rows for group, rows in groups.items() if rows.sum() >= LEAST_GROUP_ROWS}


def segments_section(evaluation: Evaluation, settings: CreditSettings) -> Section:
    labels, risk, known = evaluation.labels(), evaluation.risk, ~np.isnan(evaluation.labels())
    blocks: list[Block] = []
    for name in _segment_fields(evaluation.tested, settings):
        rows: list[list[tables.Cell]] = []
        for group, members in groups_of(evaluation.tested.fields[name]).items():
            loans = members & known
            predicted = tables.percent(risk[loans].mean() if loans.any() else None)
            observed, ranking = rate_estimate(labels[loans]), auc_estimate(labels[loans], risk[loans])
            counts = int(members.sum()), int(loans.sum()), int(labels[loans].sum())
            rows.append([group, *counts, predicted, ranged_percent(observed), ranged(ranking)])
        headers = ["Segment", "Applications", "Loans", "Defaults", "Predicted", "Observed", "AUC"]
        blocks += [tables.table(headers, rows, name)] if rows else []
    text = "The test applications by segment. " if blocks else "No text field has a few common values. "
    return Section("Segments", [f"{text}`credit.segments` names the fields to split them by.", *blocks])


def _segment_fields(dataset: TrainingSet, settings: CreditSettings) -> list[str]:
    if settings.segments is not None:
        return [name for name in dataset.fields if fold(name) in map(fold, settings.segments)]
    return [
        name
        for name, column in dataset.fields.items()
        if column.dtype == pl.String
        and column_name("field", name) in dataset.inputs
        and 2 <= column.drop_nulls().n_unique() <= _MOST_SEGMENT_VALUES
    ][:_DEFAULT_SEGMENTS]
