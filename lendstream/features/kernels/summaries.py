"""Summaries of archived events, which are read in their place when a window holds all of them.

A summary retains a few of the events themselves: each series' first and last, and one for each distinct value. The
other events are reduced to moments. Reading the retained events like any others then gives exact answers.
"""

import numpy as np

from lendstream.features.kernels import Floats, Ints, kernel, moments, sliding
from lendstream.features.kernels.cells import filled
from lendstream.features.kernels.windows import (
    AGGREGATE,
    DISTINCT,
    FIRST,
    IS_NUMERIC,
    MEDIAN,
    SERIES,
    WINDOW,
    Program,
    empty_series,
    select,
)


@kernel
def summarise(program: Program, cells: Ints, parts: Floats, most_distinct: int) -> tuple[Ints, Floats, int]:
    """Which events are retained, each series' moments, and the longest window that the summary cannot serve.

    `parts` has the moments of the summaries whose retained events are among the events.
    """
    packed, retained, unserved_ms = empty_series(cells.shape[1]), filled(cells.shape[1], 0), 0
    rows, values, _ = packed
    for feature in range(len(program.features)):
        aggregate, window_ms = (
            program.features[feature, AGGREGATE],
            program.windows_ms[program.features[feature, WINDOW]],
        )
        found = select(program, program.features[feature, SERIES], cells, 0, packed) if aggregate >= MEDIAN else 0
        if found == 0:
            continue
        if aggregate >= FIRST:
            retained[rows[0]] = retained[rows[found - 1]] = 1
            continue
        # Distinct needs one event for each value. A median, a decayed sum and a trend need every event.
        firsts, needed = sliding.first_occurrences(values[:found]), 0
        for at in range(found):
            if aggregate != DISTINCT or firsts[at] == at:
                firsts[needed] = rows[at]
                needed += 1
        if needed > most_distinct:
            unserved_ms = max(unserved_ms, window_ms)
        else:
            for at in range(needed):
                retained[firsts[at]] = 1

    series_count = len(program.series)
    reduced = np.empty(series_count * moments.WIDTH, np.float64)
    for series in range(series_count):
        others = 0
        for at in range(select(program, series, cells, 0, packed)):
            values[others] = values[at] if program.series[series, IS_NUMERIC] else 0
            others += retained[rows[at]] == 0
        merged = moments.measure(values, 0, others, True)
        for part in range(series, len(parts) // moments.WIDTH, series_count):
            merged = moments.merge(merged, moments.load(parts, part))
        moments.save(reduced, series, merged)
    return retained, reduced, unserved_ms


@kernel
def sealed_moments(program: Program, parts: Floats, ages_ms: Ints) -> Floats:
    """Each feature's moments over the summaries in its window. A summary's age is that of its oldest event."""
    sealed = np.empty(len(program.features) * moments.WIDTH, np.float64)
    for feature in range(len(program.features)):
        series, window_ms = program.features[feature, SERIES], program.windows_ms[program.features[feature, WINDOW]]
        merged = moments.NOTHING
        for part in range(len(ages_ms)):
            if ages_ms[part] <= window_ms:
                merged = moments.merge(merged, moments.load(parts, part * len(program.series) + series))
        moments.save(sealed, feature, merged)
    return sealed
