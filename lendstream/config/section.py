"""The base of every section of the config file."""

from typing import Any

from pydantic import BaseModel, ConfigDict, Field


class Section(BaseModel):
    """Refuses unknown keys, since a misspelt setting would otherwise be silently ignored."""

    model_config = ConfigDict(
        extra="forbid", frozen=True, validate_default=True, serialize_by_alias=True, allow_inf_nan=False
    )


def duration(key: str, default: str, description: str) -> Any:
    """A `Duration` field: `key = "7d"` in the file, milliseconds under the field's own name in Python."""
    return Field(default, alias=key, description=description)
