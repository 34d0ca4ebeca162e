"""The `[fields.NAME]` sections: what sound input looks like, where training's own findings will not do."""

from collections.abc import Mapping
from typing import Annotated, Literal, Self

from pydantic import AfterValidator, Field, model_validator

from lendstream.config.section import Section
from lendstream.events.topics import APPLICATIONS
from lendstream.events.values import Codes, Scalar, fold


class FieldSettings(Section):
    kind: Literal["number", "text", "flag"] | None = Field(
        None, description="How the field is read. By default, as most of its values in training were."
    )
    required: bool | None = Field(None, description="Whether an application without it has an issue.")
    min: float | None = Field(None, description="The lowest sound value of a number.")
    max: float | None = Field(None, description="The highest sound value of a number.")
    values: Annotated[list[Scalar], Field(min_length=1)] | Literal["any"] | None = Field(
        None, description='All the sound values, or "any" to accept values that training did not see.'
    )
    missing: list[Scalar] = Field([], description="Further codes that stand for no value, such as -999.")
    special: list[float] = Field(
        [], description="Codes of a number that are no amounts, such as 98. Training gives each a level of its own."
    )

    @property
    def has_range(self) -> bool:
        return self.min is not None or self.max is not None

    @property
    def declared_kind(self) -> Literal["number", "text", "flag"] | None:
        return "number" if self.has_range else self.kind

    @model_validator(mode="after")
    def _check_range(self) -> Self:
        if self.min is not None and self.max is not None and self.min > self.max:
            raise ValueError("`min` is above `max`; swap them")
        if self.has_range and self.kind not in (None, "number"):
            raise ValueError(f"`min` and `max` are for numbers, but `kind` is {self.kind!r}")
        return self


def _check_names(fields: dict[str, FieldSettings]) -> dict[str, FieldSettings]:
    spellings: dict[str, str] = {}
    for name in fields:
        if (other := spellings.setdefault(fold(name), name)) != name:
            raise ValueError(f"{other!r} and {name!r} are one field, since letter case does not count. Keep one")
    return fields


FieldSections = Annotated[dict[str, FieldSettings], AfterValidator(_check_names)]


def missing_codes(fields: Mapping[str, FieldSettings]) -> Codes:
    codes = {name: list(settings.missing) for name, settings in fields.items() if settings.missing}
    return {APPLICATIONS: codes} if codes else {}
