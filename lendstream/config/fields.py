"""The `[fields.NAME]` sections: what sound input looks like, where training's own findings will not do."""

from pydantic import Field

from lendstream.config.section import Section
from lendstream.events.values import Scalar


class FieldSettings(Section):
    required: bool | None = Field(None, description="Whether an application without it has an issue.")
    min: float | None = Field(None, description="The lowest sound value.")
    max: float | None = Field(None, description="The highest sound value.")
    missing: list[Scalar] = Field([], description="Further codes that stand for no value, such as -999.")
