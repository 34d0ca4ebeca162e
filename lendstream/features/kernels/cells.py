"""A cell is any attribute value in 64 bits, so that one column can mix types and equal values have equal bits.

A number is its own floating-point bits. Everything else lies among the NaNs, which no event can carry.
"""

import numpy as np

from lendstream.features.kernels import helper

MISSING = 0x7FF8 << 48
FALSE = MISSING + 1
TRUE = MISSING + 2
# Plus the text's code in a dictionary.
TEXT = MISSING + 3


@helper
def to_cell(number: float) -> int:
    """Missing if the number overflowed. Adding zero turns -0.0 into 0.0."""
    return np.float64(number + 0.0).view(np.int64) if np.isfinite(number) else MISSING  # type: ignore[return-value]


@helper
def to_number(cell: int) -> float:
    return np.int64(cell).view(np.float64)
