"""Evaluates velocity features over events that are sorted by entity and time."""

from typing import NamedTuple

import numpy as np

from lendstream.features.kernels import Floats, Ints, helper, kernel, moments, sliding
from lendstream.features.kernels.cells import FALSE, MISSING, TEXT, to_cell
from lendstream.features.kernels.ordering import first_at_or_after

# In the order of `config.features.Aggregate`.
COUNT, SUM, MEAN, MIN, MAX, STD, MEDIAN, DISTINCT, FIRST, LAST, SINCE_FIRST, SINCE_LAST = range(12)
NO_FIELD = -1
_LONG_WINDOW_ROWS = 256


class Program(NamedTuple):
    """A feature set as integers. A series is the events and the field that some features share."""

    series: Ints  # rows of (column or NO_FIELD, whether numeric, first condition, end of conditions)
    conditions: Ints  # rows of (column, cell); neighbours on one column are alternatives
    features: Ints  # rows of (series, aggregate, window, row of the output), sorted by series
    windows_ms: Ints


class Series(NamedTuple):
    """The matching events, packed. `before[row]` is how many of them precede that row of the source."""

    rows: Ints
    values: Ints
    before: Ints


@helper
def empty_series(length: int) -> Series:
    return Series(np.empty(length + 1, np.int64), np.empty(length + 1, np.int64), np.empty(length + 1, np.int64))


@helper
def select(program: Program, series: int, cells: Ints, base: int, into: Series) -> int:
    """Packs the matching events, from row `base` on, and returns their number."""
    rows, values, before = into
    length = len(rows) - 1
    # `before` first counts how many of the filter's columns each row matches.
    for row in range(length):
        before[row] = 0
    required, previous = 0, NO_FIELD
    for condition in range(program.series[series, 2], program.series[series, 3]):
        column, wanted = program.conditions[condition, 0], program.conditions[condition, 1]
        required += column != previous
        previous, source = column, cells[column][base:]
        for row in range(length):
            before[row] += source[row] == wanted
    column, numeric, found = program.series[series, 0], program.series[series, 1], 0
    if column == NO_FIELD:
        for row in range(length):
            matches = before[row] == required
            before[row], rows[found] = found, row
            found += matches
    else:
        source, limit = cells[column][base:], TEXT if numeric else 0x7FFFFFFFFFFFFFFF
        for row in range(length):
            cell = source[row]
            matches = (before[row] == required) & (cell != MISSING) & (cell < limit)
            before[row], rows[found], values[found] = found, row, cell
            found += matches
        for at in range(found if numeric else 0):
            if values[at] >= FALSE:
                values[at] = to_cell(float(values[at] - FALSE))
    before[length] = found
    return found


@helper
def _from_moments(aggregate: int, found: moments.Moments) -> int:
    if aggregate == SUM:
        return to_cell(found[moments.SUM])
    if found[moments.COUNT] == 0:
        return MISSING
    if aggregate == MEAN:
        return to_cell(found[moments.SUM] / found[moments.COUNT])
    if aggregate == STD:
        return to_cell(moments.standard_deviation(found))
    return to_cell(found[moments.LEAST] if aggregate == MIN else found[moments.GREATEST])


@helper
def _by_moments(aggregate: int, numbers: Ints, starts: Ints, stops: Ints, sealed: moments.Moments, out: Ints) -> None:
    """Long windows are put together from blocks, each measured once."""
    squares = aggregate == STD
    block_rows = int(np.sqrt(float(stops[-1]))) + _LONG_WINDOW_ROWS
    blocks, measured = np.empty((stops[-1] // block_rows) * moments.WIDTH, np.float64), 0
    for query in range(len(starts)):
        start, stop, found = starts[query], stops[query], sealed
        if stop - start > 2 * block_rows:
            first, end = start // block_rows + 1, stop // block_rows
            found = moments.merge(found, moments.measure(numbers, start, first * block_rows, squares))
            for block in range(first, end):
                if block >= measured:
                    at = block * block_rows
                    moments.save(blocks, block, moments.measure(numbers, at, at + block_rows, squares))
                found = moments.merge(found, moments.load(blocks, block))
            start, measured = end * block_rows, end
        out[query] = _from_moments(aggregate, moments.merge(found, moments.measure(numbers, start, stop, squares)))


@kernel
def evaluate(program: Program, times: Ints, cells: Ints, queries: Ints, sealed: Floats) -> Ints:
    """A cell for each feature and query.

    `cells` has a row for each field. A query is (its entity's first event, the end of its events, its time), and
    queries are sorted. `sealed` has each feature's moments of events that a tape's summaries stand for.
    """
    count, base, windows = len(queries), queries[0, 0], len(program.windows_ms)
    out = np.empty((len(program.features), count), np.int64)
    edges = np.empty((windows + 1, count), np.int64)
    for query in range(count):
        start, time_ms = queries[query, 0], queries[query, 2]
        stop = first_at_or_after(times, start, queries[query, 1], time_ms)
        edges[windows, query] = stop - base
        for window in range(windows):
            edges[window, query] = first_at_or_after(times, start, stop, time_ms - program.windows_ms[window]) - base

    packed, selected = empty_series(edges[windows, count - 1]), -1
    rows, values, before = packed
    starts, stops = np.empty(count, np.int64), np.empty(count, np.int64)
    for feature in range(len(program.features)):
        series, aggregate = program.features[feature, 0], program.features[feature, 1]
        window, result = program.features[feature, 2], out[program.features[feature, 3]]
        if series != selected:
            select(program, series, cells, base, packed)
            selected = series
        for query in range(count):
            starts[query], stops[query] = before[edges[window, query]], before[edges[windows, query]]
        if aggregate == COUNT:
            for query in range(count):
                result[query] = to_cell(sealed[feature * moments.WIDTH] + (stops[query] - starts[query]))
        elif aggregate <= STD:
            _by_moments(aggregate, values, starts, stops, moments.load(sealed, feature), result)
        elif aggregate == MEDIAN:
            sliding.median(values, starts, stops, result)
        elif aggregate == DISTINCT:
            sliding.distinct(values, starts, stops, result)
        else:
            for query in range(count):
                at = starts[query] if aggregate == FIRST or aggregate == SINCE_FIRST else stops[query] - 1  # noqa: SIM109
                if starts[query] == stops[query]:
                    result[query] = MISSING
                elif aggregate <= LAST:
                    result[query] = values[at]
                else:
                    result[query] = to_cell((queries[query, 2] - times[base + rows[at]]) / 1000)
    return out
