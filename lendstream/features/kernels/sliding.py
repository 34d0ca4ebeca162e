"""`distinct` and `median`, which no summary of fixed size can give.

Windows only move forwards. Each run of overlapping windows is served by sliding one tally
along it, so many applications on one busy entity do not cost its whole window each.
"""

from typing import NamedTuple

import numpy as np

from lendstream.features.kernels import Ints, helper
from lendstream.features.kernels.cells import MISSING, filled, to_cell, to_number
from lendstream.features.kernels.sorting import count_up, sort_rows

# 2^64 divided by the golden ratio, as a signed integer: multiplying by it scatters similar values.
SCATTER = -0x61C8864680B583EB


class Windows(NamedTuple):
    """Query `q` reads `starts[q]:stops[q]` of a series, but for the places in `gaps[first_gap[q]:first_gap[q + 1]]`."""

    starts: Ints
    stops: Ints
    gaps: Ints
    first_gap: Ints


@helper
def size(windows: Windows, query: int) -> int:
    gaps = windows.first_gap[query + 1] - windows.first_gap[query]
    return windows.stops[query] - windows.starts[query] - gaps  # type: ignore[no-any-return]


@helper
def table_bits(entries: int) -> int:
    """The size of a hash table that stays at most half full."""
    bits = 1
    while 1 << bits < 2 * entries:
        bits += 1
    return bits


@helper
def first_occurrences(values: Ints) -> Ints:
    """For each row, the earliest row with the same value."""
    bits = table_bits(len(values))
    mask = (1 << bits) - 1
    slots, firsts = filled(mask + 1, -1), np.empty(len(values), np.int64)
    for row in range(len(values)):
        slot = (values[row] * SCATTER >> 64 - bits) & mask
        while slots[slot] >= 0 and values[slots[slot]] != values[row]:
            slot = (slot + 1) & mask
        if slots[slot] < 0:
            slots[slot] = row
        firsts[row] = slots[slot]
    return firsts


@helper
def _end_of_run(starts: Ints, stops: Ints, query: int) -> int:
    query += 1
    while query < len(starts) and starts[query] < stops[query - 1]:
        query += 1
    return query


@helper
def distinct(values: Ints, windows: Windows, out: Ints) -> None:
    starts, stops, gaps, first_gap = windows
    run = 0
    while run < len(starts):
        end, base = _end_of_run(starts, stops, run), starts[run]
        if stops[end - 1] - base < 2:
            for query in range(run, end):
                out[query] = to_cell(float(size(windows, query)))
        else:
            firsts = first_occurrences(values[base : stops[end - 1]])
            tally = filled(len(firsts), 0)
            left = right = found = 0
            for query in range(run, end):
                while right < stops[query] - base:
                    found += tally[firsts[right]] == 0
                    tally[firsts[right]] += 1
                    right += 1
                while left < starts[query] - base:
                    tally[firsts[left]] -= 1
                    found -= tally[firsts[left]] == 0
                    left += 1
                lost = 0
                for gap in range(first_gap[query], first_gap[query + 1]):
                    tally[firsts[gaps[gap] - base]] -= 1
                    lost += tally[firsts[gaps[gap] - base]] == 0
                for gap in range(first_gap[query], first_gap[query + 1]):
                    tally[firsts[gaps[gap] - base]] += 1
                out[query] = to_cell(float(found - lost))
        run = end


@helper
def _tally_rank(tree: Ints, rank: int, change: int) -> None:
    rank += 1
    while rank < len(tree):
        tree[rank] += change
        rank += rank & -rank


@helper
def _nth_rank(tree: Ints, nth: int) -> int:
    """Descends a Fenwick tree of how many rows in the window have each rank."""
    rank, step = 0, 1 << table_bits(len(tree))
    while step:
        if rank + step < len(tree) and tree[rank + step] <= nth:
            rank += step
            nth -= tree[rank]
        step >>= 1
    return rank


@helper
def median(numbers: Ints, windows: Windows, out: Ints) -> None:
    starts, stops, gaps, first_gap = windows
    run = 0
    while run < len(starts):
        end, base = _end_of_run(starts, stops, run), starts[run]
        length = stops[end - 1] - base
        if length < 2:
            for query in range(run, end):
                out[query] = numbers[base] if size(windows, query) else MISSING
            run = end
            continue
        by_size, ranks, tree = count_up(length), np.empty(length, np.int64), filled(length + 1, 0)
        for row in range(length):
            # Flipping a negative float's lower bits makes its integer sort as the number does.
            ranks[row] = numbers[base + row] ^ (numbers[base + row] >> 63 & 0x7FFFFFFFFFFFFFFF)
        sort_rows(by_size, ranks, None)
        for rank in range(length):
            ranks[by_size[rank]] = rank
        left = right = base
        for query in range(run, end):
            for row in range(right, stops[query]):
                _tally_rank(tree, ranks[row - base], 1)
            for row in range(left, starts[query]):
                _tally_rank(tree, ranks[row - base], -1)
            left, right = starts[query], stops[query]
            count = size(windows, query)
            if count == 0:
                out[query] = MISSING
                continue
            for gap in range(first_gap[query], first_gap[query + 1]):
                _tally_rank(tree, ranks[gaps[gap] - base], -1)
            low = to_number(numbers[base + by_size[_nth_rank(tree, (count - 1) >> 1)]])
            high = to_number(numbers[base + by_size[_nth_rank(tree, count >> 1)]])
            for gap in range(first_gap[query], first_gap[query + 1]):
                _tally_rank(tree, ranks[gaps[gap] - base], 1)
            out[query] = to_cell((low + high) / 2 if np.isfinite(low + high) else low / 2 + high / 2)
        run = end
