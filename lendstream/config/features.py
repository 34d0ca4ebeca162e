"""The `[features.NAME]` sections: velocity features, and the ratios and expressions that are derived from them."""

import graphlib
import math
import operator
from collections.abc import Iterable
from functools import lru_cache
from typing import Annotated, Any, Literal, Self

from pydantic import (
    AfterValidator,
    AwareDatetime,
    BeforeValidator,
    Field,
    TypeAdapter,
    field_validator,
    model_validator,
)

from lendstream.config.section import Section
from lendstream.events.values import Scalar, fold
from lendstream.times import Duration

Aggregate = Literal[
    "count", "sum", "mean", "min", "max", "std", "median", "decayed_sum", "trend",
    "distinct", "first", "last", "since_first", "since_last",
]  # fmt: skip
Topic = Literal["activity", "applications", "outcomes"]

FIELDLESS_AGGREGATES = ("count", "since_first", "since_last")
NUMERIC_AGGREGATES = ("sum", "mean", "min", "max", "std", "median", "decayed_sum", "trend")
APPLICANT = "applicant_id"
MAX_FEATURES = 2000
MAX_FIELDS_PER_TOPIC = 200
MAX_NAME_LENGTH = 200
TIME = "time"
_RESERVED_NAMES = ("application_id", "applicant_id", TIME)

FieldName = Annotated[str, Field(min_length=1, max_length=MAX_NAME_LENGTH)]


def _is_unset(value: object) -> bool:
    return value is None


class Comparison(Section):
    """A test of a number in a `where`, such as `{ above = 100 }`. A value that is no number passes none."""

    above: float | None = Field(None, exclude_if=_is_unset, description="The value must be greater than this.")
    at_least: float | None = Field(None, exclude_if=_is_unset, description="The value must be this or greater.")
    below: float | None = Field(None, exclude_if=_is_unset, description="The value must be less than this.")
    at_most: float | None = Field(None, exclude_if=_is_unset, description="The value must be this or less.")

    @model_validator(mode="after")
    def _check_bounds(self) -> Self:
        if not self.model_dump():
            raise ValueError("a comparison needs `above`, `at_least`, `below` or `at_most`")
        if self.lowest > self.highest:
            raise ValueError("no number passes this comparison. Check its bounds")
        return self

    @property
    def lowest(self) -> float:
        """The lowest number that passes."""
        above = -math.inf if self.above is None else math.nextafter(self.above, math.inf)
        return above if self.at_least is None else max(above, self.at_least)

    @property
    def highest(self) -> float:
        """The highest number that passes."""
        below = math.inf if self.below is None else math.nextafter(self.below, -math.inf)
        return below if self.at_most is None else min(below, self.at_most)


def _check_choices(value: object) -> object:
    if isinstance(value, dict | Comparison):
        return Comparison.model_validate(value)
    choices = value if isinstance(value, list) else [value]
    if not choices:
        raise ValueError("an empty list matches no event. List at least one value")
    for choice in choices:
        if not isinstance(choice, Scalar):
            raise ValueError(f"expected a text, a number, a boolean or a list of them; found {choice!r:.80}")
        if isinstance(choice, int) and abs(choice) > 2**53:
            raise ValueError(f"events carry an integer above 2^53 as text. Put {choice!r:.80} in quotes")
    return value


class _Definition(Section):
    """What every kind of feature has."""

    searched_until: AwareDatetime | None = Field(
        None,
        exclude_if=_is_unset,
        description="Written by `search`, which saw the outcomes of applications before this time. "
        "A report never tests the feature on those.",
    )


class Velocity(_Definition):
    aggregate: Aggregate = Field(description="What to compute over the window's events.")
    field: FieldName | None = Field(
        None, description="What to aggregate. `count`, `since_first` and `since_last` take none."
    )
    where: dict[FieldName, Annotated[Scalar | list[Scalar] | Comparison, BeforeValidator(_check_choices)]] = Field(
        default_factory=dict, description="Fields and their values. All must match, and a list means any of its values."
    )
    window_ms: Duration = Field(alias="window", description="How far back from the application to look.")
    on: Topic = Field("activity", description="The topic whose events are aggregated.")
    by: FieldName = Field(
        APPLICANT, description="`applicant_id`, or an attribute that the application and the events share."
    )
    half_life_ms: Duration | None = Field(
        None,
        alias="half_life",
        exclude_if=_is_unset,
        description="For `decayed_sum`: the age at which an event counts half.",
    )

    @model_validator(mode="after")
    def _check_slots(self) -> Self:
        if self.aggregate in FIELDLESS_AGGREGATES and self.field is not None:
            raise ValueError(f"`{self.aggregate}` takes no `field`, found {self.field!r}. Choose events with `where`")
        if self.aggregate not in FIELDLESS_AGGREGATES and self.field is None:
            raise ValueError(f'`{self.aggregate}` needs a `field`, such as field = "amount"')
        if self.window_ms == 0:
            raise ValueError('a `window` of zero holds no event. Give at least "1s"')
        if self.aggregate == "decayed_sum" and not self.half_life_ms:
            raise ValueError('`decayed_sum` needs a `half_life` above zero, such as half_life = "7d"')
        if self.aggregate != "decayed_sum" and self.half_life_ms is not None:
            raise ValueError(f"`{self.aggregate}` takes no `half_life`. Only `decayed_sum` does")
        if self.by in ("action", "outcome", "application_id"):
            raise ValueError(f"`by` is applicant_id or an attribute of the application; found {self.by!r}")
        return self

    @property
    def choices(self) -> dict[str, list[Scalar]]:
        """The part of `where` that names values, with a list for every field."""
        named = {field: value for field, value in self.where.items() if not isinstance(value, Comparison)}
        return {field: value if isinstance(value, list) else [value] for field, value in named.items()}

    @property
    def comparisons(self) -> dict[str, Comparison]:
        """The rest of `where`."""
        return {field: value for field, value in self.where.items() if isinstance(value, Comparison)}

    @property
    def fields(self) -> list[str]:
        """What it reads of each event, apart from the time and `by`."""
        return [*self.where] if self.field is None else [*self.where, self.field]


class Ratio(_Definition):
    ratio: tuple[str, str] = Field(description="The names of two other features: the numerator, then the denominator.")


class Formula(_Definition):
    """A feature that an expression computes from the application's fields, its time and other features."""

    expression: str = Field(description="Polars SQL that gives a number. True and false count as 1 and 0.")
    kinds: dict[str, Literal["number", "text", "flag"]] = Field(
        default_factory=dict,
        exclude_if=operator.not_,
        description="How each field and feature in the expression is read. Training fills it in.",
    )

    @field_validator("expression")
    @classmethod
    def _check_syntax(cls, sql: str) -> str:
        _names_in(sql)
        return sql

    @property
    def names(self) -> list[str]:
        """What it reads, as it spells them."""
        return _names_in(self.expression)


@lru_cache(maxsize=MAX_FEATURES)
def _names_in(sql: str) -> list[str]:
    # Polars is an extra, and slow to import.
    from lendstream.expressions import ExpressionError, names_in

    try:
        return names_in(sql)
    except ExpressionError as error:
        raise ValueError(str(error).rstrip(".")) from None


def _choose_kind(section: Any) -> Any:
    # Choosing first keeps the errors to those of the kind that was meant.
    if isinstance(section, _Definition):
        return section
    keys = section if isinstance(section, dict) else ()
    return (Ratio if "ratio" in keys else Formula if "expression" in keys else Velocity).model_validate(section)


Feature = Annotated[Velocity | Ratio | Formula, BeforeValidator(_choose_kind)]


def velocities(features: dict[str, Feature]) -> dict[str, Velocity]:
    return {name: feature for name, feature in features.items() if isinstance(feature, Velocity)}


def feature_named(name: str, features: dict[str, Feature]) -> str | None:
    """The feature that an expression means by a name, in any letter case. A feature hides a field of its name."""
    return name if name in features else next((known for known in features if fold(known) == fold(name)), None)


def parts_of(name: str, features: dict[str, Feature]) -> list[str]:
    """The features that one is computed from."""
    if isinstance(feature := features[name], Formula):
        return [part for read in feature.names if (part := feature_named(read, features))]
    return list(feature.ratio) if isinstance(feature, Ratio) else []


def with_parts(names: Iterable[str], features: dict[str, Feature]) -> dict[str, Feature]:
    """These features, and all that they are computed from at any depth."""
    found: dict[str, Feature] = {}
    for name in (waiting := list(names)):
        if name not in found:
            found[name] = features[name]
            waiting += parts_of(name, features)
    return found


def formula_fields(features: dict[str, Feature]) -> list[str]:
    """The application's own fields that the expressions among these features read."""
    names = (name for each in features.values() if isinstance(each, Formula) for name in each.kinds or each.names)
    return [name for name in dict.fromkeys(names) if fold(name) != TIME and not feature_named(name, features)]


def derived_in_rounds(features: dict[str, Feature]) -> list[list[str]]:
    """The ratios and expressions, in rounds. Each needs only velocity features, and those of earlier rounds."""
    derived = {name: parts_of(name, features) for name, each in features.items() if not isinstance(each, Velocity)}
    order = graphlib.TopologicalSorter(
        {name: [*filter(derived.__contains__, parts)] for name, parts in derived.items()}
    )
    order.prepare()
    rounds = []
    while ready := order.get_ready():
        rounds.append(list(ready))
        order.done(*ready)
    return rounds


def _check_set(features: dict[str, Feature]) -> dict[str, Feature]:
    if len(features) > MAX_FEATURES:
        raise ValueError(f"found {len(features):,} features; the limit is {MAX_FEATURES:,}")
    for name, feature in features.items():
        if name in _RESERVED_NAMES:
            raise ValueError(f"the name {name!r} is reserved for the application's own column. Rename the feature")
        if not (name[:1].isalnum() or name[:1] == "_") or not name.isprintable() or len(name) > MAX_NAME_LENGTH:
            raise ValueError(
                f"expected a name of up to {MAX_NAME_LENGTH} printable characters that starts with a letter, "
                f"a digit or _; found {name!r:.80}"
            )
        for part in feature.ratio if isinstance(feature, Ratio) else ():
            if part not in features:
                raise ValueError(f"the ratio {name!r} uses {part!r}, which is not defined. Add [features.{part}]")
    try:
        derived_in_rounds(features)
    except graphlib.CycleError as error:
        raise ValueError(f"a feature cannot depend on itself; found the cycle {' -> '.join(error.args[1])}") from None
    for topic in {feature.on for feature in velocities(features).values()}:
        fields = {field for feature in velocities(features).values() if feature.on == topic for field in feature.fields}
        if len(fields) > MAX_FIELDS_PER_TOPIC:
            raise ValueError(f"the features read {len(fields)} fields of {topic}; the limit is {MAX_FIELDS_PER_TOPIC}")
    return features


FeatureSet = Annotated[dict[str, Feature], AfterValidator(_check_set)]

_AS_JSON = TypeAdapter(dict[str, Feature])


def encode_features(features: FeatureSet) -> str:
    return _AS_JSON.dump_json(features).decode()


@lru_cache(maxsize=64)
def decode_features(definitions: str) -> FeatureSet:
    return _AS_JSON.validate_json(definitions)
