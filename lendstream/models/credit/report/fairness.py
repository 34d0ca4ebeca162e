"""Compares approval and error rates across the groups of each protected field."""

from typing import NamedTuple

import numpy as np
import polars as pl
from numpy.typing import NDArray

from lendstream.config.credit import is_age
from lendstream.events.values import NO_VALUE, fold
from lendstream.models.credit.encoding_kernels import Floats
from lendstream.models.credit.report.groups import LEAST_GROUP_ROWS, MISSING, OTHERS, Groups, groups_of
from lendstream.models.credit.training_set import TrainingSet
from lendstream.reports import Section, tables, warning
from lendstream.reports.page import Block
from lendstream.reports.tables import ranged_percent
from lendstream.stats import rate_estimate, ratio_estimate

_FOUR_FIFTHS = 0.8
# A smaller group is approved most only by chance too often to measure the others against.
_LEAST_REFERENCE_SHARE = 0.02
_UNSTATED = {*NO_VALUE, MISSING, OTHERS, "unknown", "xna", "not provided", "not disclosed", "prefer not to say"}
# Regulation B protects those of 62 and over most.
_AGE_BANDS = {"under 25": 25, "25 to 39": 40, "40 to 61": 62, "62 and over": np.inf}


class Fairness(NamedTuple):
    section: Section
    warnings: list[str]


def compare_groups(dataset: TrainingSet, approved: NDArray[np.bool_], target: str, policy_in_words: str) -> Fairness:
    blocks: list[Block] = []
    warnings = []
    for name in dataset.protected:
        groups = _groups(name, dataset.fields[name])
        if sum(fold(group) not in _UNSTATED for group in groups) > 1:
            table, its_warnings = _compare(name, groups, dataset.target(target), approved)
            blocks += [table, *map(warning, its_warnings)]
            warnings += its_warnings
    text = (
        f"Applications decided under {policy_in_words}. The ratio is to the stated group that is approved most, of "
        "those with 2% of the applications. Error rates are known only for drawn loans. Leaving a field out of a "
        f"model does not stop other inputs from standing in for it. Groups of under {LEAST_GROUP_ROWS} are pooled."
        if blocks
        else f"No protected field has two groups of {LEAST_GROUP_ROWS} applications, so none are compared. "
        "`credit.fairness_groups` names further fields to compare by."
    )
    return Fairness(Section("Fairness", [text, *blocks]), warnings)


def _compare(name: str, groups: Groups, labels: Floats, approved: NDArray[np.bool_]) -> tuple[Block, list[str]]:
    stated = [group for group in groups if fold(group) not in _UNSTATED]
    large = [group for group in stated if groups[group].mean() >= _LEAST_REFERENCE_SHARE] or stated
    favoured = max(large, key=lambda group: approved[groups[group]].mean())
    rows: list[list[tables.Cell]] = []
    short = []
    for group, members in groups.items():
        ratio = ratio_estimate(approved[members], approved[groups[favoured]])
        rows.append(
            [
                group,
                int(members.sum()),
                ranged_percent(rate_estimate(approved[members])),
                "1" if group == favoured else tables.with_interval(*(tables.number(value, 2) for value in ratio)),
                ranged_percent(rate_estimate(~approved[members & (labels == 0)])),
                ranged_percent(rate_estimate(approved[members & (labels == 1)])),
            ]
        )
        if group in stated and ratio.value < _FOUR_FIFTHS:
            short.append(f"{group} ({ratio.value:.2f}{'' if ratio.high < _FOUR_FIFTHS else ', within chance'})")
    headers = ["Group", "Rows", "Approval rate", "Ratio", "Good loans not approved", "Defaults approved"]
    text = f"By {name}, approved at under four fifths of the rate of {favoured}: {'; '.join(short)}."
    return tables.table(headers, rows, name), [text] if short else []


def _groups(name: str, column: pl.Series) -> Groups:
    if is_age(name) and column.dtype.is_numeric() and column.is_between(15, 120).mean() == 1:
        bands = np.searchsorted(list(_AGE_BANDS.values()), column.fill_null(0).to_numpy(), "right")
        names = pl.Series(list(_AGE_BANDS)).gather(bands).set(column.is_null(), None)
        groups = groups_of(names)
        return {group: groups[group] for group in [*_AGE_BANDS, OTHERS, MISSING] if group in groups}
    return groups_of(column)
