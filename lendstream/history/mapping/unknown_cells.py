"""Marks a cell whose value cannot be known. It then holds the cause, and spoils only the sections that read it."""

import base64
import hashlib
import uuid

import polars as pl

# The highest character, so that one comparison finds the cells that start with it.
UNKNOWN = "\U0010ffff"
OBJECT = f"{UNKNOWN}an object. Map one of its keys"
UNAVAILABLE = (
    f"{UNKNOWN}Debezium's placeholder for a long value that the update did not change. "
    "Set the table's REPLICA IDENTITY to FULL"
)

_TEXT = "__debezium_unavailable_value"
_BYTES = _TEXT.encode()
# As a cell's text, from a column of text, bytes, an array or an hstore.
PLACEHOLDERS = frozenset(
    {
        *(_TEXT, str(_BYTES), base64.b64encode(_BYTES).decode(), _BYTES.hex()),
        *(f'["{_TEXT}"]', f'["{base64.b64encode(_BYTES).decode()}"]', str(list(_BYTES)).replace(" ", "")),
        f'["{uuid.UUID(bytes=hashlib.md5(_BYTES, usedforsecurity=False).digest(), version=3)}"]',
        f'{{"{_TEXT}":"{_TEXT}"}}',
    }
)


def has_unknown(text: pl.Series) -> bool:
    return str(text.max()) >= UNKNOWN


def cause_of(text: str) -> str:
    return text.removeprefix(UNKNOWN)
