"""The ways in which a mapping says where a field's value comes from."""

from datetime import date, datetime
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, model_validator

from lendstream.config.section import Section, duration
from lendstream.history.columns import Kind
from lendstream.times import Duration

Unit = Literal["milliseconds", "seconds", "minutes", "hours", "days", "months"]


def _listed(value: object) -> object:
    """One value stands for a list of it, and a number or a boolean for its text."""
    values = value if isinstance(value, list) else [value]
    return [str(item).lower() if isinstance(item, int | float) else item for item in values]


Texts = Annotated[list[str], BeforeValidator(_listed)]


class Source(Section):
    """Where a field comes from: a column, several joined by colons, or a constant.

    `values` translates what the column holds. `missing` adds to the table's words for no value.
    """

    column: Texts = Field(default_factory=list, description="A column, or several whose values are joined by colons.")
    value: str | None = Field(None, min_length=1, description="A constant, in place of a column.")
    values: dict[str, Texts] | None = Field(
        None, description="Translates what the column holds. An outcome may become several, or none."
    )
    missing: Texts = Field(default_factory=list, description="Further words that mean no value in this column.")

    @model_validator(mode="before")
    @classmethod
    def _from_name(cls, value: Any) -> Any:
        return value if isinstance(value, dict | Source) else {"column": value}

    @model_validator(mode="after")
    def _check_one(self) -> Self:
        if bool(self.column) == (self.value is not None):
            raise ValueError('expected a column\'s name, or a constant such as { value = "login" }')
        return self


class TimeSource(Source):
    """Two columns are a date and a time of day. `plus` is a number of `unit`, or a column of them."""

    format: str | None = Field(None, description="A strftime pattern, or `epoch_s`, `epoch_ms` or `excel`.")
    plus: Annotated[float, Field(strict=True)] | str | None = Field(
        None, description="A number of `unit` to add, or a column of such numbers."
    )
    unit: Unit | None = Field(None, description="The unit of `plus`.")

    @model_validator(mode="before")
    @classmethod
    def _spell_constant(cls, value: Any) -> Any:
        if isinstance(value, dict) and isinstance(value.get("value"), date | datetime):
            return value | {"value": value["value"].isoformat()}
        return value

    @model_validator(mode="after")
    def _check_offset(self) -> Self:
        if (self.plus is None) != (self.unit is None):
            raise ValueError("`plus` and `unit` go together")
        if "%Z" in (self.format or ""):
            raise ValueError("%Z would be ignored, as names such as CST are ambiguous. Spell it out, and set time_zone")
        if self.values is not None or self.missing:
            raise ValueError("a time has no `values` or `missing`")
        return self


class Attribute(Section):
    """Where an attribute comes from. `amount = "number"` reads the column of the same name.

    A wide table has a column for each offset. `missing` adds to the table's words for no value.
    """

    kind: Kind = Field(description="How the values are read.")
    column: Texts = Field(
        default_factory=list, description="By default the attribute's name. With `wide`, a column for each offset."
    )
    missing: Texts = Field(
        default_factory=list, description="Further codes that mean no value. They also apply to live events."
    )

    @model_validator(mode="before")
    @classmethod
    def _from_kind(cls, value: Any) -> Any:
        return {"kind": value} if isinstance(value, str) else value


class Wide(Section):
    """Makes an event for each offset from the row's time."""

    offsets: list[int] = Field(min_length=1, description="How far each event is from the row's time.")
    unit: Unit = Field("months", description="The unit of the offsets.")


class Journey(Section):
    """Groups actions by their session, or else until a silence longer than `gap`."""

    session: Source | None = Field(None, description="The session's id. Each session is one visit.")
    gap_ms: Duration = duration(
        "gap", "30m", description="The longest silence within a visit, and between it and its application."
    )
