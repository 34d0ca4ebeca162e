"""Puts events in order: by entity, then by time, then by `event_id` as text."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from lendstream.features.kernels import Bytes, Ints, helper, kernel
from lendstream.features.kernels.cells import MISSING, filled

# Row numbers at half the size of `Ints`: much of the time to load a large history goes on getting memory.
Rows = NDArray[np.uint32]


class Ids(NamedTuple):
    """Each row's id is `data[starts[row]:stops[row]]`. UTF-8 bytes sort as their text does."""

    data: Bytes
    starts: Ints
    stops: Ints


@helper
def _id_precedes(ids: Ids, a: int, b: int) -> bool:
    at_a, at_b = ids.starts[a], ids.starts[b]
    while at_a < ids.stops[a] and at_b < ids.stops[b]:
        if ids.data[at_a] != ids.data[at_b]:
            return ids.data[at_a] < ids.data[at_b]  # type: ignore[no-any-return]
        at_a += 1
        at_b += 1
    return at_b < ids.stops[b]  # type: ignore[no-any-return]


@helper
def sort_rows(rows: Ints, keys: Ints, ids: Ids | None) -> None:
    """Sorts row numbers in place. A merge sort, so that rows which are nearly in order cost little."""
    spare = np.empty(len(rows), np.int64)
    width = 1
    while width < len(rows):
        for middle in range(width, len(rows), 2 * width):
            if keys[rows[middle - 1]] < keys[rows[middle]]:
                continue
            target, right, stop = middle - width, middle, min(middle + width, len(rows))
            for left in range(width):
                spare[left] = rows[target + left]
            left = 0
            while left < width:
                from_right = right < stop and keys[rows[right]] < keys[spare[left]]
                if ids is not None and right < stop and keys[rows[right]] == keys[spare[left]]:
                    from_right = _id_precedes(ids, rows[right], spare[left])
                rows[target] = rows[right] if from_right else spare[left]
                right += from_right
                left += not from_right
                target += 1
        width *= 2


@helper
def count_up(length: int) -> Ints:
    """`np.arange`, which Numba is slower to compile."""
    rows = np.empty(length, np.int64)
    for row in range(length):
        rows[row] = row
    return rows


@helper
def first_at_or_after(times: Ints, start: int, stop: int, time_ms: int) -> int:
    if start == stop or times[start] >= time_ms:
        return start
    if times[stop - 1] < time_ms:
        return stop
    while start < stop:
        middle = (start + stop) >> 1
        if times[middle] < time_ms:
            start = middle + 1
        else:
            stop = middle
    return start


@kernel
def group_by_entity(entities: Rows, entity_count: int) -> tuple[Rows, Ints]:
    """A counting sort. Each row's entity is replaced by its place. Returns each place's row, and each entity's first.

    Rows of the entity numbered `entity_count` are unwanted, and all get one spare last place.
    """
    offsets = filled(entity_count + 3, 0)
    for entity in entities:
        offsets[entity + 2] += 1
    for entity in range(entity_count + 1):
        offsets[entity + 1] += offsets[entity]
    rows = np.empty(offsets[entity_count + 1] + 1, np.uint32)
    for row in range(len(entities)):
        entity = entities[row]
        place = offsets[entity + 1]
        offsets[entity + 1] += entity < entity_count
        entities[row], rows[place] = place, row
    return rows, offsets[: entity_count + 1]


@kernel
def has_ties(times: Ints, cells: Ints, offsets: Ints) -> bool:
    """Whether some entity has two different values at one time."""
    for entity in range(len(offsets) - 1):
        previous = -1
        for row in range(offsets[entity], offsets[entity + 1]):
            if cells[row] != MISSING:
                if previous >= 0 and times[previous] == times[row] and cells[previous] != cells[row]:
                    return True
                previous = row
    return False


@helper
def _rearrange(values: Ints | Rows, start: int, order: Ints) -> None:
    moved = np.empty(len(order), values.dtype)
    for at in range(len(order)):
        moved[at] = values[order[at]]
    for at in range(len(order)):
        values[start + at] = moved[at]


@kernel
def sort_events(table: Ints, rows: Rows, offsets: Ints, ids: Ids | None) -> None:
    """Sorts each entity's columns of the table, whose first row is the time, and its `rows` with them."""
    times = table[0]
    for entity in range(len(offsets) - 1):
        start, stop = offsets[entity], offsets[entity + 1]
        at = start + 1
        while at < stop and times[at - 1] <= times[at] - (ids is not None):
            at += 1
        if at >= stop:
            continue
        order = count_up(stop - start)
        for at in range(len(order)):
            order[at] += start
        sort_rows(order, times, ids)
        _rearrange(rows, start, order)
        for field in range(len(table)):
            _rearrange(table[field], start, order)


@kernel
def scatter(values: Ints, places: Rows, target: Ints) -> None:
    for row in range(len(values)):
        target[places[row]] = values[row]
