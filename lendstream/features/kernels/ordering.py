"""The order of events: by time, then by `event_id` as text."""

from typing import NamedTuple

import numpy as np

from lendstream.features.kernels import Bytes, Ints, helper, kernel
from lendstream.features.kernels.cells import MISSING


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


@helper
def filled(length: int, value: int) -> Ints:
    array = np.empty(length, np.int64)
    for at in range(length):
        array[at] = value
    return array


@kernel
def group_by_entity(entities: Ints, entity_count: int) -> tuple[Ints, Ints]:
    """A counting sort: the rows, and where each entity's begin. Rows of entity -1 are left out."""
    offsets = filled(entity_count + 2, 0)
    for entity in entities:
        offsets[entity + 2] += entity >= 0
    for entity in range(entity_count + 1):
        offsets[entity + 1] += offsets[entity]
    rows = np.empty(offsets[-1], np.int64)
    for row in range(len(entities)):
        if entities[row] >= 0:
            rows[offsets[entities[row] + 1]] = row
            offsets[entities[row] + 1] += 1
    return rows, offsets[:-1]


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


@kernel
def place_events(rows: Ints, offsets: Ints, times: Ints, ids: Ids | None, places: Ints, sorted_times: Ints) -> None:
    """Sorts each entity's rows, and notes where each row ends up."""
    for entity in range(len(offsets) - 1):
        start, stop = offsets[entity], offsets[entity + 1]
        for at in range(start + 1, stop):
            if times[rows[at - 1]] > times[rows[at]] - (ids is not None):
                sort_rows(rows[start:stop], times, ids)
                break
        for at in range(start, stop):
            places[rows[at]], sorted_times[at] = at, times[rows[at]]


@kernel
def scatter(values: Ints, places: Ints, target: Ints) -> None:
    for row in range(len(values)):
        target[places[row]] = values[row]
