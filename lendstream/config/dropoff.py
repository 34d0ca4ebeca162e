"""The `[dropoff]` section: how the drop-off model is trained."""

from pydantic import Field

from lendstream.config.section import Section

MAX_JOURNEY_ATTRIBUTES = 8


class DropoffSettings(Section):
    class_weight: float = Field(
        1.0, ge=0.05, le=20, description="What a dropped journey counts for in training, against a completed one."
    )
    label_smoothing: float = Field(0.0, ge=0, le=0.5, description="The share of each label that is taken as noise.")
    attributes: list[str] | None = Field(
        None,
        max_length=MAX_JOURNEY_ATTRIBUTES,
        description="The activity attributes to read. By default, those that say most about leaving.",
    )
    units: int = Field(24, ge=4, le=128, description="The size of each GRU's state.")
