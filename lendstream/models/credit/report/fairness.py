"""Compares approval and error rates across the groups of each protected field."""

import numpy as np
import polars as pl
from numpy.typing import NDArray

from lendstream.models.credit.evaluation import Evaluation
from lendstream.models.reference import common_values
from lendstream.reports import Section, tables, warning
from lendstream.reports.page import Block
from lendstream.reports.tables import ranged_percent
from lendstream.stats import rate_estimate, ratio_estimate

_MOST_GROUPS, _LEAST_GROUP_ROWS = 8, 20
_FOUR_FIFTHS = 0.8
# The approval rate to compare at when the history has no rejects to take one from.
_FALLBACK_APPROVAL_RATE = 0.8


def fairness_section(evaluation: Evaluation, cutoff: float | None) -> Section:
    """Compares groups at one cut-off. `cutoff` is the highest `p_default` that the policy approves, if it has one."""
    groupings = {name: _groups(evaluation.tested.fields[name]) for name in evaluation.tested.protected}
    if not any(len(groups) > 1 for groups in groupings.values()):
        text = (
            f"No protected field has two groups of {_LEAST_GROUP_ROWS} test applications, so none are compared. "
            "`credit.fairness_groups` names further fields to compare by."
        )
        return Section("Fairness", [text])
    origin = "the policy's cut-off"
    if cutoff is None:
        decisions = evaluation.labels("credit")
        rate = float(np.nanmean(decisions)) if (decisions == 0).any() else _FALLBACK_APPROVAL_RATE
        cutoff = float(np.quantile(evaluation.risk, rate))
        origin = f"which approves {rate:.0%}{', as the old policy did' if (decisions == 0).any() else ''}"
    blocks: list[Block] = [
        f"The test applications, approved up to a p_default of {cutoff:.4f}, {origin}. The ratio is to the group that "
        "is approved most. Error rates are known only for drawn loans. Leaving a field out of a model does not stop "
        f"other inputs from standing in for it. Groups of under {_LEAST_GROUP_ROWS} applications are not shown."
    ]
    for name, groups in groupings.items():
        if len(groups) > 1:
            blocks += _compare(name, groups, evaluation, evaluation.risk <= cutoff)
    return Section("Fairness", blocks)


def _compare(
    name: str, groups: dict[str, NDArray[np.bool_]], evaluation: Evaluation, approved: NDArray[np.bool_]
) -> list[Block]:
    labels = evaluation.labels()
    favoured = max(groups.values(), key=lambda members: approved[members].mean())
    rows: list[list[tables.Cell]] = []
    warnings = []
    for group, members in groups.items():
        ratio = ratio_estimate(approved[members], approved[favoured])
        rows.append(
            [
                group,
                int(members.sum()),
                ranged_percent(rate_estimate(approved[members])),
                "1" if members is favoured else tables.with_interval(*(tables.number(value, 2) for value in ratio)),
                ranged_percent(rate_estimate(~approved[members & (labels == 0)])),
                ranged_percent(rate_estimate(approved[members & (labels == 1)])),
            ]
        )
        if ratio.value < _FOUR_FIFTHS:
            certainty = "" if ratio.high < _FOUR_FIFTHS else ", though chance could explain that"
            warnings.append(
                f"By {name}, the group {group} is approved at under four fifths of the highest rate{certainty}."
            )
    headers = ["Group", "Rows", "Approval rate", "Ratio", "Good loans declined", "Defaults approved"]
    return [tables.table(headers, rows, name), *([warning(" ".join(warnings))] if warnings else [])]


def _groups(column: pl.Series) -> dict[str, NDArray[np.bool_]]:
    """The rows of each group of a field. A number that takes many values is split at its quartiles."""
    if column.dtype.is_numeric() and column.n_unique() > _MOST_GROUPS:
        numbers = column.to_numpy()
        bands = np.searchsorted(np.nanquantile(numbers, [0.25, 0.5, 0.75]), numbers)
        members = [(bands == band) & ~np.isnan(numbers) for band in range(4)]
        groups = {f"{numbers[rows].min():g} to {numbers[rows].max():g}": rows for rows in members if rows.any()}
    else:
        groups = {
            f"{value:g}" if isinstance(value, float) else str(value): column.eq_missing(value).to_numpy()
            for value in sorted(common_values(column, _MOST_GROUPS, _LEAST_GROUP_ROWS))
        }
    groups["(missing)"] = column.is_null().to_numpy()
    return {group: rows for group, rows in groups.items() if rows.sum() >= _LEAST_GROUP_ROWS}
