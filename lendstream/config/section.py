"""The base of every section of the config file."""

from typing import Any

from pydantic import BaseModel, ConfigDict, Field, ValidationError, model_validator

from lendstream.errors import nearest


class Section(BaseModel):
    """Refuses unknown keys, since a misspelt setting would otherwise be silently ignored."""

    model_config = ConfigDict(
        extra="forbid", frozen=True, validate_default=True, serialize_by_alias=True, allow_inf_nan=False
    )

    @model_validator(mode="before")
    @classmethod
    def _list_valid_keys(cls, given: Any) -> Any:
        valid = [field.alias or name for name, field in cls.model_fields.items()]
        errors: list[Any] = []
        for key in [key for key in given if key not in valid] if isinstance(given, dict) else ():
            hint = f" Did you mean {close!r}?" if (close := nearest(str(key), valid)) else ""
            error = ValueError(f"unknown key.{hint} The keys here are: {', '.join(valid)}")
            errors.append({"type": "value_error", "loc": (key,), "input": key, "ctx": {"error": error}})
        if errors:
            raise ValidationError.from_exception_data(cls.__name__, errors)
        return given


def duration(key: str, default: str, description: str) -> Any:
    """A `Duration` field: `key = "7d"` in the file, milliseconds under the field's own name in Python."""
    return Field(default, alias=key, description=description)


def optional(default: Any, description: str, **limits: Any) -> Any:
    """A key that is not written while it has its default, so that adding it changed no policy's version."""
    return Field(default, description=description, exclude_if=lambda value: value == default, **limits)
