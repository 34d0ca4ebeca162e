"""What sound input looks like, and the checks of an application's fields against that."""

import math
from collections.abc import Collection, Mapping
from functools import lru_cache
from typing import NamedTuple, Self

import numpy as np
import polars as pl
from numpy.typing import NDArray
from pydantic import BaseModel

from lendstream.config.fields import FieldSettings
from lendstream.events.values import (
    NULLS,
    Scalar,
    UnreadableError,
    Value,
    as_category,
    as_number,
    fold,
    looks_like_a_code,
    matches,
)
from lendstream.history.columns import Kind, attributes_among, is_word
from lendstream.history.typed_columns import READERS, columns_of, map_distinct, read_or_none

# Each problem completes the sentence "NAME is ...". None quotes the value, which may be personal.
MISSING = "missing"
AMBIGUOUS = "sent twice, with different values"
UNKNOWN = "not one of the known values"
CODE = "a usual code for no value"
RENAMED = "missing, but was sent under a name that is spelt almost alike"


def kind_of_value(value: Scalar) -> Kind:
    return "flag" if isinstance(value, bool) else "text" if isinstance(value, str) else "number"


class FieldProfile(BaseModel, frozen=True):
    """What a sound value of one field looks like."""

    kind: Kind
    required: bool = False
    min: float | None = None
    max: float | None = None
    values: list[Scalar] | None = None
    """All the sound values, if they are a closed set."""

    def adjusted(self, settings: FieldSettings) -> Self:
        changes = settings.model_dump(include=set(FieldProfile.model_fields), exclude_none=True)
        if settings.values == "any":
            changes["values"] = None
        if settings.kind not in (None, self.kind):
            changes = {"min": None, "max": None, "values": None} | changes
        return self.model_copy(update=changes)


class InputProfile(BaseModel, frozen=True):
    """What a sound application looks like."""

    fields: dict[str, FieldProfile] = {}
    fewest_fields: int = 0
    """How many of the credit model's fields an application must have, even if each one alone is optional."""

    def adjusted(self, sections: Mapping[str, FieldSettings]) -> Self:
        """With the `[fields]` sections applied. One that names a new field adds it."""
        fields, names = dict(self.fields), {fold(name): name for name in self.fields}
        for name, settings in sections.items():
            name = names.get(fold(name), name)
            known = fields.get(name) or FieldProfile(kind="number" if settings.has_range else "text")
            fields[name] = known.adjusted(settings)
        return self.model_copy(update={"fields": fields})


class CheckedFields(NamedTuple):
    """One application's known fields. Each is under the profile's spelling of its name."""

    values: dict[str, Value]
    """As read. A field that is missing or unreadable is left out."""
    problems: dict[str, str]
    unreadable: Collection[str]
    """The fields that were sent, but have no one sure meaning."""
    is_empty: bool
    """Whether no field at all has a value, although the profile expects some."""


@lru_cache(maxsize=4096)
def letters_of(name: str) -> str:
    """What `revol_util`, `revolUtil` and `Revol Util` have in common."""
    return "".join(filter(str.isalnum, name.lower()))


class _FieldCheck:
    def __init__(self, name: str, profile: FieldProfile, named: Collection[Scalar]) -> None:
        self.name, self.required, self.read = name, profile.required, READERS[profile.kind]
        self.letters, self._named = letters_of(name), named
        # A code such as "0742" in a field of numbers reads as 742, which the rule that names it would not match.
        readings = ((read_or_none(profile.kind, choice), choice) for choice in named)
        self.codes = {read: choice for read, choice in readings if read is not None and not matches(read, choice)}
        is_number = profile.kind == "number"
        self._min = profile.min if is_number and profile.min is not None else -math.inf
        self._max = profile.max if is_number and profile.max is not None else math.inf
        self._values = None if profile.values is None else {read_or_none(profile.kind, each) for each in profile.values}
        # With nothing known of its values, a rule must still not compare a code as if it were one.
        is_unknown = profile.min is None and profile.max is None and profile.values is None
        self._may_hold_codes = is_unknown and (is_number or bool(named))
        # What is sound at a glance: a number in this range, or a value that was lately found sound.
        is_plain = is_number and self._values is None and not self._may_hold_codes and not self.codes
        self.plain_min, self.plain_max = (self._min, self._max) if is_plain else (math.inf, -math.inf)
        self.reading_if_sound = lru_cache(maxsize=64, typed=True)(self._reading_if_sound)

    def _reading_if_sound(self, sent: Value) -> Value:
        try:
            value = self.read(sent)
        except UnreadableError:
            return None
        return None if value is None or value in self.codes or self.problem(value) else value

    def named_as(self, value: Value) -> Scalar | None:
        """The value as a rule names it, if one does. A lender who names a value expects it, so it is sound."""
        return next((choice for choice in self._named if matches(value, choice)), None)

    def passes(self, sent: pl.Series) -> pl.Series:
        """Whether each value of a column is sure to be sound."""
        # Amounts and ids have too many different values to go through one by one.
        if self._values is None and not self._may_hold_codes:
            if self.read is as_number and sent.dtype.is_float():
                return sent.is_between(self._min, self._max)
            if self.read is as_category and sent.dtype == pl.String:
                return pl.select(~is_word(pl.lit(sent), NULLS)).to_series()
        return map_distinct(sent, lambda value: self._reading_if_sound(value) is not None, pl.Boolean())

    def problem(self, value: Scalar) -> str | None:
        if self._values is not None and value not in self._values:
            return UNKNOWN
        if self._may_hold_codes and looks_like_a_code(value):
            return CODE
        if isinstance(value, str) or self._min <= value <= self._max:
            return None
        if value < self._min:
            return f"below the expected minimum of {self._min:.15g}"
        return f"above the expected maximum of {self._max:.15g}"


class InputChecker:
    """Reads an application's fields by their kinds, and finds their problems. Missing codes must be dropped first.

    `model_fields` are those that the credit model reads. `named` has the values that rules name, by field.
    """

    def __init__(
        self,
        profile: InputProfile,
        model_fields: Collection[str] = (),
        named: Mapping[str, Collection[Scalar]] | None = None,
    ) -> None:
        self._checks = [
            _FieldCheck(name, field, (named or {}).get(fold(name), ())) for name, field in profile.fields.items()
        ]
        self._by_name = {spelling: check for check in self._checks for spelling in (check.name, fold(check.name))}
        self._model_fields = set(map(self.name_of, model_fields))
        self._fewest_fields = profile.fewest_fields
        self._by_exact_name = {check.name: check for check in self._checks}
        self._required = {check.name for check in self._checks if check.required}
        self._letters = {check.letters for check in self._checks}

    def knows(self, name: str) -> bool:
        return fold(name) in self._by_name

    def name_of(self, name: str) -> str:
        """The profile's spelling of a field's name."""
        return check.name if (check := self._by_name.get(fold(name))) else name

    def check(self, attributes: Mapping[str, Value]) -> CheckedFields:
        if values := self._if_plainly_sound(attributes):
            return CheckedFields(values, {}, (), is_empty=False)
        values, unreadable = self._read(attributes)
        is_empty = not values and bool(self._checks) and all(as_category(sent) is None for sent in attributes.values())
        too_few = is_empty or len(self._model_fields.intersection(values)) < self._fewest_fields
        # A renamed field must not pass for an optional one that was left out.
        unknown = {letters_of(name) for name in attributes.keys() - self._by_name.keys() if not self.knows(name)}
        problems = {}
        for check in self._checks:
            name = check.name
            if name in unreadable:
                problems[name] = unreadable[name]
            elif (value := values.get(name)) is None:
                if check.letters in unknown:
                    problems[name] = RENAMED
                elif check.required or (too_few and name in self._model_fields):
                    problems[name] = MISSING
            elif (problem := check.problem(value)) and check.named_as(value) is None:
                problems[name] = problem
        return CheckedFields(values, problems, unreadable, is_empty)

    def _if_plainly_sound(self, attributes: Mapping[str, Value]) -> dict[str, Value] | None:
        """The values of the usual application, which has no problem and spells each name as the profile does."""
        values: dict[str, Value] = {}
        check_of = self._by_exact_name.get
        for name, sent in attributes.items():
            if (check := check_of(name)) is None:
                if letters_of(name) in self._letters:
                    return None
            elif (type(sent) is float or type(sent) is int) and check.plain_min <= sent <= check.plain_max:
                values[name] = sent
            elif (value := check.reading_if_sound(sent)) is not None:
                values[name] = value
            elif sent is not None:
                return None
        is_whole = values.keys() >= self._required and len(self._model_fields & values.keys()) >= self._fewest_fields
        return values if is_whole else None

    def suspects(self, table: pl.DataFrame) -> NDArray[np.bool_]:
        """Which rows of a scanned table may have a problem. `check` finds none in the others, and is far slower."""
        suspect, model_fields = np.zeros(len(table), np.bool_), np.zeros(len(table), np.int64)
        unknown = {letters_of(name) for _, name in attributes_among(table.columns) if not self.knows(name)}
        for check in self._checks:
            sound = np.zeros(len(table), np.bool_)
            for sent in columns_of(table, check.name):
                passes = check.passes(sent).fill_null(False).to_numpy()
                sound |= passes
                suspect |= sent.is_not_null().to_numpy() & ~passes
            suspect |= (check.required or check.letters in unknown) & ~sound
            model_fields += sound & (check.name in self._model_fields)
        return suspect | (model_fields < max(self._fewest_fields, 1))

    def _read(self, attributes: Mapping[str, Value]) -> tuple[dict[str, Value], dict[str, str]]:
        values: dict[str, Value] = {}
        unreadable: dict[str, str] = {}
        for name, sent in attributes.items():
            if (check := self._by_name.get(name) or self._by_name.get(fold(name))) is None:
                continue
            try:
                value = check.read(sent)
                if check.codes and value is not None:
                    value = check.codes.get(value, value)
            except UnreadableError as error:
                if (value := check.named_as(sent)) is None:
                    unreadable[check.name] = str(error)
            if value is not None and values.setdefault(check.name, value) != value:
                unreadable.setdefault(check.name, AMBIGUOUS)
        for name in unreadable:
            values.pop(name, None)
        return values, unreadable
