"""Evaluates velocity features over events that are sorted by entity and time."""

from typing import NamedTuple

import numpy as np

from lendstream.features.kernels import Floats, Ints, helper, kernel, moments, sliding, timed
from lendstream.features.kernels.cells import FALSE, MISSING, TEXT, filled, to_cell, to_number
from lendstream.features.kernels.sliding import Windows
from lendstream.features.kernels.sorting import first_at_or_after

# In the order of `config.features.Aggregate`.
COUNT, SUM, MEAN, MIN, MAX, STD, MEDIAN, DECAYED_SUM, TREND, DISTINCT, FIRST, LAST, SINCE_FIRST, SINCE_LAST = range(14)
NO_FIELD = -1
# The columns of a program's `series`, `conditions` and `features`.
COLUMN, IS_NUMERIC, CONDITIONS_START, CONDITIONS_STOP = range(4)
TESTED_COLUMN, WANTED_CELL, HIGHEST_CELL = range(3)
SERIES, AGGREGATE, WINDOW, OUTPUT_ROW, HALF_LIFE = range(5)
# A query's columns: the rows of its entity's events, its time, and the part of `own_rows` that it leaves out.
START, STOP, TIME, OWN_START, OWN_STOP = range(5)
_LONG_WINDOW_ROWS = 256


class Program(NamedTuple):
    """A feature set as integers. A series is the events and the field that some features share."""

    # The column is NO_FIELD if only the events' times are read.
    series: Ints
    # Neighbours on one column are alternatives. Unless the highest cell is MISSING, it and the wanted one are a range.
    conditions: Ints
    # Sorted by series.
    features: Ints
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
def _is_between(cell: int, lowest: int, highest: int) -> bool:
    number = float(cell - FALSE) if FALSE <= cell < TEXT else to_number(cell)
    return to_number(lowest) <= number <= to_number(highest)


@helper
def select(program: Program, series: int, cells: Ints, base: int, into: Series) -> int:
    """Packs the matching events, from row `base` on, and returns their number."""
    rows, values, before = into
    length = len(rows) - 1
    # `before` first counts how many of the filter's columns each row matches.
    for row in range(length):
        before[row] = 0
    required, previous = 0, NO_FIELD
    for condition in range(program.series[series, CONDITIONS_START], program.series[series, CONDITIONS_STOP]):
        column, wanted = program.conditions[condition, TESTED_COLUMN], program.conditions[condition, WANTED_CELL]
        required += column != previous
        previous, source = column, cells[column][base:]
        highest = program.conditions[condition, HIGHEST_CELL]
        if highest == MISSING:
            for row in range(length):
                before[row] += source[row] == wanted
        else:
            for row in range(length):
                before[row] += _is_between(source[row], wanted, highest)
    column, numeric, found = program.series[series, COLUMN], program.series[series, IS_NUMERIC], 0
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
def _by_moments(aggregate: int, numbers: Ints, windows: Windows, sealed: moments.Moments, out: Ints) -> None:
    """Long windows are put together from blocks, each measured once."""
    starts, stops, gaps, first_gap = windows
    squares = aggregate == STD
    block_rows = int(np.sqrt(float(stops[-1]))) + _LONG_WINDOW_ROWS
    blocks = np.empty((stops[-1] // block_rows) * moments.WIDTH, np.float64)
    for block in range(stops[-1] // block_rows):
        blocks[block * moments.WIDTH + moments.COUNT] = 0
    for query in range(len(starts)):
        start, found = starts[query], sealed
        for gap in range(first_gap[query], first_gap[query + 1] + 1):
            stop = gaps[gap] if gap < first_gap[query + 1] else stops[query]
            if stop - start > 2 * block_rows:
                first, end = start // block_rows + 1, stop // block_rows
                found = moments.merge(found, moments.measure(numbers, start, first * block_rows, squares))
                for block in range(first, end):
                    if blocks[block * moments.WIDTH + moments.COUNT] == 0:
                        at = block * block_rows
                        moments.save(blocks, block, moments.measure(numbers, at, at + block_rows, squares))
                    found = moments.merge(found, moments.load(blocks, block))
                start = end * block_rows
            found = moments.merge(found, moments.measure(numbers, start, stop, squares))
            start = stop + 1
        out[query] = _from_moments(aggregate, found)


@helper
def _find_gaps(queries: Ints, own_rows: Ints, base: int, before: Ints, windows: Windows) -> None:
    """Fills in the places that each query's own events have in the series and the window."""
    found = 0
    for query in range(len(queries)):
        for own in range(queries[query, OWN_START], queries[query, OWN_STOP]):
            row = own_rows[own] - base
            if windows.starts[query] <= before[row] < min(before[row + 1], windows.stops[query]):
                windows.gaps[found] = before[row]
                found += 1
        windows.first_gap[query + 1] = found


@helper
def _outermost(windows: Windows, query: int, earliest: bool) -> int:
    """The place of the earliest or the latest event of a window that is not empty."""
    first, end = windows.first_gap[query], windows.first_gap[query + 1]
    at = windows.starts[query] if earliest else windows.stops[query] - 1
    for skipped in range(end - first):
        if windows.gaps[first + skipped if earliest else end - 1 - skipped] == at:
            at += 1 if earliest else -1
    return at  # type: ignore[no-any-return]


@kernel
def evaluate(program: Program, times: Ints, cells: Ints, queries: Ints, own_rows: Ints, sealed: Floats) -> Ints:
    """A cell for each feature and query.

    `cells` has a row for each column of the program. Queries are sorted by entity and time. Each leaves out a run of
    `own_rows`: rows of its entity that precede its time, in order. `sealed` has each feature's moments of the events
    that summaries stand for.
    """
    count, base, lengths = len(queries), queries[0, START], len(program.windows_ms)
    out = np.empty((len(program.features), count), np.int64)
    edges, own_count = np.empty((lengths + 1, count), np.int64), 0
    for query in range(count):
        start, time_ms = queries[query, START], queries[query, TIME]
        stop = first_at_or_after(times, start, queries[query, STOP], time_ms)
        edges[lengths, query] = stop - base
        own_count += queries[query, OWN_STOP] - queries[query, OWN_START]
        for window in range(lengths):
            edges[window, query] = first_at_or_after(times, start, stop, time_ms - program.windows_ms[window]) - base

    packed, selected = empty_series(edges[lengths, count - 1]), -1
    rows, values, before = packed
    starts, stops = np.empty(count, np.int64), np.empty(count, np.int64)
    windows = Windows(starts, stops, np.empty(own_count, np.int64), filled(count + 1, 0))
    for feature in range(len(program.features)):
        series, aggregate = program.features[feature, SERIES], program.features[feature, AGGREGATE]
        window, result = program.features[feature, WINDOW], out[program.features[feature, OUTPUT_ROW]]
        if series != selected:
            select(program, series, cells, base, packed)
            selected = series
        for query in range(count):
            starts[query], stops[query] = before[edges[window, query]], before[edges[lengths, query]]
        if own_count:
            _find_gaps(queries, own_rows, base, before, windows)
        if aggregate == COUNT:
            for query in range(count):
                result[query] = to_cell(sealed[feature * moments.WIDTH] + sliding.size(windows, query))
        elif aggregate <= STD:
            _by_moments(aggregate, values, windows, moments.load(sealed, feature), result)
        elif aggregate == MEDIAN:
            sliding.median(values, windows, result)
        elif aggregate <= TREND:
            packed_times, places = np.empty(stops[-1], np.int64), np.empty(stops[-1], np.int64)
            for at in range(stops[-1]):
                packed_times[at] = times[base + rows[at]]
            for query in range(count):
                held = places[: timed.places_in(windows, query, places)]
                if aggregate == TREND:
                    result[query] = timed.trend(values, packed_times, held)
                else:
                    half_life_ms = program.features[feature, HALF_LIFE]
                    result[query] = timed.decayed_sum(values, packed_times, held, queries[query, TIME], half_life_ms)
        elif aggregate == DISTINCT:
            sliding.distinct(values, windows, result)
        else:
            for query in range(count):
                at = _outermost(windows, query, aggregate == FIRST or aggregate == SINCE_FIRST)  # noqa: SIM109
                if sliding.size(windows, query) == 0:
                    result[query] = MISSING
                elif aggregate <= LAST:
                    result[query] = values[at]
                else:
                    result[query] = to_cell((queries[query, TIME] - times[base + rows[at]]) / 1000)
    return out
