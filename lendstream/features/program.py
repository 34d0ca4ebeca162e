"""Translates feature definitions into the integers that the kernels run on."""

from collections.abc import Callable, Sequence
from typing import get_args

import numpy as np

from lendstream.config.features import NUMERIC_AGGREGATES, Aggregate, Velocity
from lendstream.events.topics import INPUT_TOPICS
from lendstream.events.values import Scalar
from lendstream.features.fields import EVENT
from lendstream.features.kernels import Ints
from lendstream.features.kernels.cells import FALSE, TEXT
from lendstream.features.kernels.windows import NO_FIELD, Program

WHOLE_AGGREGATES = ("count", "distinct")
PICKING_AGGREGATES = ("first", "last")
_AGGREGATES = get_args(Aggregate)


def cell_of(value: Scalar, text_code: Callable[[str], int]) -> int:
    if isinstance(value, str):
        return TEXT + text_code(value)
    return FALSE + value if isinstance(value, bool) else int(np.float64(value + 0.0).view(np.int64))


def build_program(features: Sequence[Velocity], columns: Sequence[str], text_code: Callable[[str], int]) -> Program:
    """`columns` names the rows of the cells. If `EVENT` is among them, the events are of mixed topics."""
    windows_ms = sorted({feature.window_ms for feature in features})
    series: dict[tuple[int, bool, tuple[tuple[int, int], ...]], int] = {}
    steps = []
    for position, feature in enumerate(features):
        matches = {
            (columns.index(field), cell_of(choice, text_code))
            for field, choices in feature.choices.items()
            for choice in choices
        }
        if EVENT in columns:
            matches.add((columns.index(EVENT), INPUT_TOPICS.index(feature.on)))
        column = NO_FIELD if feature.field is None else columns.index(feature.field)
        key = (column, feature.aggregate in NUMERIC_AGGREGATES, tuple(sorted(matches)))
        aggregate, window = _AGGREGATES.index(feature.aggregate), windows_ms.index(feature.window_ms)
        steps.append((series.setdefault(key, len(series)), aggregate, window, position))

    conditions: list[tuple[int, int]] = []
    layout = []
    for column, numeric, own_conditions in series:
        layout.append((column, numeric, len(conditions), len(conditions) + len(own_conditions)))
        conditions += own_conditions
    return Program(_table(layout, 4), _table(conditions, 2), _table(sorted(steps), 4), np.array(windows_ms, np.int64))


def _table(rows: Sequence[tuple[int, ...]], width: int) -> Ints:
    return np.array(rows, np.int64).reshape(-1, width)
