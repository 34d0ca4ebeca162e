"""A cell is any attribute value in 64 bits, so that one column can mix types and equal values have equal bits.

A number is its own floating-point bits. Everything else lies among the NaNs, which no event can carry.
"""

import numpy as np

from lendstream.features.kernels import Ints, helper, kernel

MISSING = 0x7FF8 << 48
FALSE = MISSING + 1
TRUE = MISSING + 2
# Plus the text's code in a dictionary.
TEXT = MISSING + 3
# The ways to read a text: as sent unless it is blank, in the form that its spellings share, as a number, or untouched.
AS_SENT, COMPARABLE, AS_NUMBER, EXACT = range(4)


@helper
def to_cell(number: float) -> int:
    """Missing if the number overflowed. Adding zero turns -0.0 into 0.0."""
    return np.float64(number + 0.0).view(np.int64) if np.isfinite(number) else MISSING  # type: ignore[return-value]


@helper
def to_number(cell: int) -> float:
    return np.int64(cell).view(np.float64)


@helper
def filled(length: int, value: int) -> Ints:
    array = np.empty(length, np.int64)
    for at in range(length):
        array[at] = value
    return array


@kernel
def texts_to_read(cells: Ints, plan: Ints, texts: Ints) -> tuple[Ints, Ints]:
    """Finds the distinct texts that `read_texts` will need. Returns each code's place among them, and their extents.

    `plan` has a (row of `cells`, reading) for each row to make. `texts` has each code's (start, stop) in the data.
    """
    places, extents, found = filled(len(texts), -1), np.empty((len(texts), 2), np.int64), 0
    for column in range(len(plan)):
        for event in range(0 if plan[column, 1] == EXACT else cells.shape[1]):
            cell = cells[plan[column, 0], event]
            if cell >= TEXT and places[cell - TEXT] < 0:
                places[cell - TEXT] = found
                extents[found, 0], extents[found, 1] = texts[cell - TEXT, 0], texts[cell - TEXT, 1]
                found += 1
    return places, extents[:found]


@kernel
def read_texts(cells: Ints, plan: Ints, places: Ints, readings: Ints) -> Ints:
    """The rows that `plan` asks for. For each place, `readings` has the text's COMPARABLE and AS_NUMBER cells."""
    read = np.empty((len(plan), cells.shape[1]), np.int64)
    for column in range(len(plan)):
        source, reading = plan[column, 0], plan[column, 1]
        for event in range(cells.shape[1]):
            cell = cells[source, event]
            if cell >= TEXT and reading != EXACT:
                meaning = readings[2 * places[cell - TEXT] + (reading == AS_NUMBER)]
                cell = cell if reading == AS_SENT and meaning != MISSING else meaning
            read[column, event] = cell
    return read
