"""Turns stored entries (see `online.rows`) straight into sorted columns, with no Python objects."""

import numpy as np

from lendstream.features.kernels import Bytes, Ints, helper, kernel
from lendstream.features.kernels.cells import FALSE, MISSING, TEXT, TRUE, filled, to_cell, to_number
from lendstream.features.kernels.sliding import SCATTER, table_bits
from lendstream.features.kernels.sorting import Ids, count_up, sort_rows

# The first columns, whatever the features. The topic's column holds the row's kind.
TOPIC_COLUMN, ACTION_COLUMN, OUTCOME_COLUMN = range(3)
_NIL, _FALSE, _TRUE, _FLOAT, _UINT8, _INT8, _STR8, _MAP16 = 0xC0, 0xC2, 0xC3, 0xCB, 0xCC, 0xD0, 0xD9, 0xDE
_WHOLE, _REAL, _STRING, _MAP, _CELL = range(5)


@helper
def _token(data: Bytes, at: int) -> tuple[int, int, int]:
    """The kind of the value at `at`, its payload (a text's or a map's is its length), and where its header ends."""
    tag = np.int64(data[at])
    at += 1
    if tag < 0x80 or tag >= 0xE0:
        return _WHOLE, tag - 256 * (tag >= 0xE0), at  # type: ignore[return-value]
    if tag < _NIL:
        return (_STRING if tag >= 0xA0 else _MAP), tag & (31 if tag >= 0xA0 else 15), at  # type: ignore[return-value]
    if tag <= _TRUE:
        return _CELL, MISSING if tag == _NIL else FALSE if tag == _FALSE else TRUE, at
    if tag == _FLOAT:
        kind, size = _REAL, 8
    elif tag < _STR8:
        kind, size = _WHOLE, 1 << int(tag - _UINT8 & 3)
    elif tag < _MAP16:
        kind, size = _STRING, 1 << int(tag - _STR8)
    else:
        kind, size = _MAP, 2
    payload = -1 if _INT8 <= tag < _STR8 and data[at] >= 0x80 else 0
    for byte in range(at, at + size):
        payload = payload << 8 | np.int64(data[byte])  # type: ignore[assignment]
    return kind, payload, at + size


@helper
def _code(data: Bytes, start: int, length: int, slots: Ints, texts: Ints, new_code: int) -> int:
    """The text's code. An unknown text gets `new_code`, and is remembered unless that is negative."""
    hashed, mask = length, len(slots) - 1
    for at in range(start, start + length):
        hashed = hashed * 257 + np.int64(data[at])  # type: ignore[assignment]
    slot = (hashed * SCATTER >> 32) & mask
    while slots[slot] >= 0:
        code = slots[slot]
        if texts[code, 1] - texts[code, 0] == length:
            same, known = 0, texts[code, 0]
            while same < length and data[known + same] == data[start + same]:
                same += 1
            if same == length:
                return code  # type: ignore[no-any-return]
        slot = (slot + 1) & mask
    if new_code >= 0:
        slots[slot], texts[new_code, 0], texts[new_code, 1] = new_code, start, start + length
    return new_code


@kernel
def unpack(data: Bytes, known_texts: int, columns: int, entries: int) -> tuple[Ints, Ints, Ints, Ints]:
    """Times, cells, and the (start, stop) in the data of each text code and of each entry.

    `data` opens with the known texts, of which the first name the columns.
    """
    most_texts = known_texts + min(entries * (columns - 1), len(data) >> 1)
    slots, texts = filled(1 << table_bits(most_texts), -1), np.empty((most_texts + 1, 2), np.int64)
    at = codes = 0
    for _ in range(known_texts):
        _, length, at = _token(data, at)
        _code(data, at, length, slots, texts, codes)
        at += length
        codes += 1

    arrived = filled(entries * columns, MISSING)
    times, offsets = np.empty(entries, np.int64), np.empty(entries + 1, np.int64)
    ids = Ids(data, np.empty(entries, np.int64), np.empty(entries, np.int64))
    for entry in range(entries):
        offsets[entry] = at
        _, times[entry], at = _token(data, at + 1)
        _, length, at = _token(data, at)
        ids.starts[entry], ids.stops[entry] = at, at + length
        topic = arrived[entry * columns + TOPIC_COLUMN] = data[at + length + 1]
        at += length + 2
        # The label comes first, then the map of fields.
        column, fields_left = ACTION_COLUMN if topic == 0 else OUTCOME_COLUMN, -1
        while True:
            kind, cell, at = _token(data, at)
            wanted = 0 <= column < columns
            if kind == _STRING:
                code = _code(data, at, cell, slots, texts, codes) if wanted else -1
                codes += code == codes
                at, cell = at + cell, TEXT + code
            elif kind != _CELL:
                cell = to_cell(float(cell) if kind == _WHOLE else to_number(cell))
            if wanted:
                arrived[entry * columns + column] = cell
            if fields_left < 0:
                kind, fields_left, at = _token(data, at)
                fields_left *= kind == _MAP
            if fields_left == 0:
                break
            fields_left -= 1
            _, length, at = _token(data, at)
            column = _code(data, at, length, slots, texts, ~codes)
            at += length
    offsets[entries] = at

    order = count_up(entries)
    sort_rows(order, times, ids)
    sorted_times, cells = np.empty(entries, np.int64), np.empty((columns, entries), np.int64)
    extents = np.empty((entries, 2), np.int64)
    for row in range(entries):
        entry = order[row]
        sorted_times[row], extents[row, 0], extents[row, 1] = times[entry], offsets[entry], offsets[entry + 1]
        for column in range(columns):
            cells[column, row] = arrived[entry * columns + column]
    return sorted_times, cells, texts[:codes], extents
