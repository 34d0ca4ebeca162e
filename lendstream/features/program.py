"""Translates feature definitions, and the values in events, into the integers that the kernels run on."""

import struct
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from typing import NamedTuple, get_args

import numpy as np

from lendstream.config.features import NUMERIC_AGGREGATES, Aggregate, Velocity
from lendstream.events.topics import INPUT_TOPICS
from lendstream.events.values import Scalar, UnreadableError, Value, as_flag, as_number, comparable, spellings
from lendstream.features.fields import EVENT, ID_FIELDS, kept_text
from lendstream.features.kernels import Ints
from lendstream.features.kernels.cells import AS_NUMBER, AS_SENT, COMPARABLE, EXACT, FALSE, MISSING, TEXT
from lendstream.features.kernels.windows import NO_FIELD, Program

WHOLE_AGGREGATES = ("count", "distinct")
PICKING_AGGREGATES = ("first", "last")
_AGGREGATES = get_args(Aggregate)
# The bits of -0.0, which no cell has.
_NO_CELL = -(2**63)

TextCode = Callable[[str], int]


class Column(NamedTuple):
    """A field, and one of the ways to read its texts that `kernels.cells` lists."""

    field: str
    reading: int


class _Condition(NamedTuple):
    """A row of a program's `conditions`."""

    column: int
    wanted: int
    highest: int = MISSING


TOPIC = Column(EVENT, EXACT)


def compared_column(field: str) -> Column:
    return Column(field, EXACT if field in ID_FIELDS else COMPARABLE)


def aggregated_column(field: str, aggregate: str) -> Column:
    if aggregate in NUMERIC_AGGREGATES:
        return Column(field, AS_NUMBER)
    if aggregate in PICKING_AGGREGATES and field not in ID_FIELDS:
        return Column(field, AS_SENT)
    return compared_column(field)


def columns_of(features: Iterable[Velocity]) -> list[Column]:
    columns: list[Column] = []
    for feature in features:
        columns += map(compared_column, feature.choices)
        columns += (Column(field, AS_NUMBER) for field in feature.comparisons)
        if feature.field is not None:
            columns.append(aggregated_column(feature.field, feature.aggregate))
    return list(dict.fromkeys(columns))


def quantity(value: Value) -> float | None:
    """What a sum or the like makes of a value: a number is itself, a flag is 1 or 0, and any other is skipped."""
    for read in as_number, as_flag:
        with suppress(UnreadableError):
            return None if (number := read(value)) is None else float(number)
    return None


def cell_of(value: Value, text_code: TextCode) -> int:
    if value is None:
        return MISSING
    if isinstance(value, str):
        return TEXT + text_code(value)
    return FALSE + value if isinstance(value, bool) else int.from_bytes(struct.pack(">d", value + 0.0), signed=True)


def text_cell(text: str, reading: int, text_code: TextCode) -> int:
    """The cell of a kept text, read as AS_NUMBER or as COMPARABLE."""
    return cell_of(quantity(text) if reading == AS_NUMBER else comparable(text), text_code)


def matching_values(field: str, choices: Iterable[Scalar]) -> list[Scalar]:
    """The values of a field's compared column that a `where` accepts."""
    kept = [kept_text(field, choice) if isinstance(choice, str) else choice for choice in choices]
    return kept if field in ID_FIELDS else [value for choice in kept for value in spellings(choice)]


def build_program(features: Sequence[Velocity], rows: Mapping[Column, int], text_code: TextCode) -> Program:
    """`rows` says which row of the cells holds each column. If `TOPIC` is there, the events are of mixed topics."""
    windows_ms = sorted({feature.window_ms for feature in features})
    series: dict[tuple[int, bool, tuple[_Condition, ...]], int] = {}
    steps = []
    for position, feature in enumerate(features):
        matches = {
            _Condition(rows[compared_column(field)], cell)
            for field, choices in feature.choices.items()
            for cell in [cell_of(value, text_code) for value in matching_values(field, choices)] or [_NO_CELL]
        }
        for field, comparison in feature.comparisons.items():
            bounds = (cell_of(bound, text_code) for bound in (comparison.lowest, comparison.highest))
            matches.add(_Condition(rows[Column(field, AS_NUMBER)], *bounds))
        if TOPIC in rows:
            matches.add(_Condition(rows[TOPIC], INPUT_TOPICS.index(feature.on)))
        column = NO_FIELD if feature.field is None else rows[aggregated_column(feature.field, feature.aggregate)]
        key = (column, feature.aggregate in NUMERIC_AGGREGATES, tuple(sorted(matches)))
        aggregate, window = _AGGREGATES.index(feature.aggregate), windows_ms.index(feature.window_ms)
        steps.append((series.setdefault(key, len(series)), aggregate, window, position, feature.half_life_ms or 0))

    conditions: list[_Condition] = []
    layout = []
    for column, numeric, own_conditions in series:
        layout.append((column, numeric, len(conditions), len(conditions) + len(own_conditions)))
        conditions += own_conditions
    return Program(_table(layout, 4), _table(conditions, 3), _table(sorted(steps), 5), np.array(windows_ms, np.int64))


def _table(rows: Sequence[tuple[int, ...]], width: int) -> Ints:
    return np.array(rows, np.int64).reshape(-1, width)
