"""The order of events: by time, then by `event_id` as text."""

from typing import NamedTuple

import numpy as np

from lendstream.features.kernels import Bytes, Ints, helper, kernel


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


@kernel
def group_by_entity(entities: Ints, offsets: Ints, rows: Ints) -> None:
    """A counting sort: fills `rows`, given where each entity's begin. Rows of entity -1 are left out."""
    for row in range(len(entities)):
        entity = entities[row]
        if entity >= 0:
            rows[offsets[entity]] = row
            offsets[entity] += 1


@kernel
def sort_each_entity(rows: Ints, offsets: Ints, times: Ints, ids: Ids | None) -> None:
    for entity in range(len(offsets) - 1):
        for at in range(offsets[entity] + 1, offsets[entity + 1]):
            if times[rows[at - 1]] > times[rows[at]] - (ids is not None):
                sort_rows(rows[offsets[entity] : offsets[entity + 1]], times, ids)
                break
