"""The `[features.NAME]` sections: velocity features and their ratios."""

from typing import Literal

from pydantic import Field

from lendstream.config.section import Section
from lendstream.times import Duration

Aggregate = Literal[
    "count", "sum", "mean", "min", "max", "std", "median", "distinct", "first", "last", "since_first", "since_last"
]
Scalar = bool | int | float | str


class Velocity(Section):
    aggregate: Aggregate
    field: str | None = None
    where: dict[str, Scalar | list[Scalar]] = Field(default_factory=dict)
    window_ms: Duration = Field(alias="window")
    on: Literal["activity", "applications", "outcomes"] = "activity"
    by: str = "applicant_id"


class Ratio(Section):
    ratio: tuple[str, str]


Feature = Velocity | Ratio
FeatureSet = dict[str, Feature]
