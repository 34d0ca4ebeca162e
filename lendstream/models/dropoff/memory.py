"""What is stored about an open journey between its actions, which is called its memory.

A memory is a header, the GRU state of the model that wrote it, and a trail: the journey's actions, the gaps between
them and its latest attribute values. The trail names actions and attributes by hashes, not by their place in a
vocabulary, so any other model can read it and rebuild its own state.
"""

import math
import struct
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from lendstream.config.dropoff import MAX_JOURNEY_ATTRIBUTES
from lendstream.errors import check_format
from lendstream.events.outputs import MAX_JOURNEY_STEPS

FORMAT = 1
MARK_BYTES = 7
STATE = np.dtype("<i2")
# Zero means "nothing yet" in every field. Actions come last, so that their unused places are not stored.
TRAIL = np.dtype(
    [
        ("first_ms", "<i8"),
        ("last_ms", "<i8"),
        ("names", "<u4", MAX_JOURNEY_ATTRIBUTES),
        ("values", "<f4", MAX_JOURNEY_ATTRIBUTES),
        ("steps", "<u2"),
        ("gaps", "u1", MAX_JOURNEY_STEPS),
        ("actions", "<u4", MAX_JOURNEY_STEPS),
    ]
)
_HEADER = struct.Struct(f"<B{MARK_BYTES}sH")

Records = NDArray[Any]


class MemoryLayout:
    """Turns one model's memories into a table of records, and back."""

    def __init__(self, mark: bytes, state_shape: tuple[int, ...]) -> None:
        self._header = _HEADER.pack(FORMAT, mark, math.prod(state_shape))
        self._record = np.dtype([("header", f"S{_HEADER.size}"), ("state", STATE, state_shape), ("trail", TRAIL)])
        # NumPy pads such strings with zeros on the way in and trims them on the way out.
        self._string = np.dtype(f"S{self._record.itemsize}")

    def unpack(self, memories: Sequence[bytes]) -> tuple[Records, list[int]]:
        """The records, and which of them came from another model and so have a trail but no state."""
        header = self._header
        foreign = [index for index, memory in enumerate(memories) if memory and not memory.startswith(header)]
        if foreign:
            memories = list(memories)
            for index in foreign:
                memories[index] = bytes(self._record.itemsize - TRAIL.itemsize) + _trail_of(memories[index])
        return np.frombuffer(np.array(memories, self._string), self._record), foreign

    def pack(self, records: Records) -> list[bytes]:
        records["header"] = self._header
        memories: list[bytes] = records.view(self._string).tolist()
        return memories


def _trail_of(memory: bytes) -> bytes:
    check_format("A stored journey", memory[0], FORMAT)
    _, _, state_size = _HEADER.unpack_from(memory.ljust(_HEADER.size, b"\0"))
    return memory[_HEADER.size + state_size * STATE.itemsize :]
