"""Reads a user's Polars or pandas frame as applications, and gives results back in the same kind of frame."""

import re
from collections.abc import Collection, Iterable, Mapping
from typing import TYPE_CHECKING, Any, TypeVar, cast

import numpy as np
import polars as pl

from lendstream.config.features import TIME, FeatureSet, Formula, feature_named, velocities
from lendstream.errors import UserError, nearest
from lendstream.events.values import Scalar, Value, fold
from lendstream.features.derived import DerivedFeatures
from lendstream.history.columns import KIND_TYPES, attribute_column, kind_of, without_codes
from lendstream.history.typed_columns import columns_of, read_column, split_kinds
from lendstream.models.credit.input_encoder import Source, column_name
from lendstream.models.input_checks import kind_of_value, letters_of

if TYPE_CHECKING:
    import pandas as pd

Frame = TypeVar("Frame", pl.DataFrame, "pd.DataFrame")

IDS = ("application_id", "applicant_id")
# A training table's own columns: the ids, the time and the labels.
_RESERVED = re.compile(r"application_id|applicant_id|time|credit|draw_[0-9]+|mob[0-9]+")
_MOST_NAMED = 8


def table_column(source: Source, name: str, features: FeatureSet) -> str:
    """A field's or a feature's column: its name, or `field:NAME` or `feature:NAME` if that name is taken."""
    is_taken = _RESERVED.fullmatch(fold(name)) or (source == "field" and feature_named(name, features))
    return column_name(source, name) if is_taken else name


class Applications:
    """A frame's rows as applications. Names match in any letter case, as they do in events."""

    def __init__(self, frame: Any, features: FeatureSet) -> None:
        library = next(filter({"polars", "pandas"}.__contains__, _libraries(frame)), None)
        if library is None or type(frame).__name__ in ("LazyFrame", "Series"):
            raise UserError(f"expected a Polars or pandas DataFrame, found {type(frame).__name__}.")
        self._frame, self._features, self._is_pandas, self.height = frame, features, library == "pandas", len(frame)
        self._names: dict[str, Any] = {}
        for name in frame.columns:
            if fold(str(name)) in self._names:
                raise UserError(f"the frame has two columns named {name!r}, letter case aside. Keep one.")
            self._names[fold(str(name))] = name

    def require(self, fields: Iterable[str], features: FeatureSet) -> None:
        """Refuses a frame that lacks one of these fields, or a column that these features are made from."""
        wanted = [table_column("field", name, self._features) for name in fields]
        wanted += (table_column("feature", name, self._features) for name in velocities(features))
        if any(isinstance(each, Formula) and TIME in map(fold, each.names) for each in features.values()):
            wanted.append(TIME)
        if lacking := [name for name in dict.fromkeys(wanted) if fold(name) not in self._names]:
            spare = [str(self._names[name]) for name in self._names.keys() - map(fold, wanted)]
            named = [
                f"{name!r} (it has {close!r})" if (close := _likeliest(name, spare)) else repr(name)
                for name in lacking[:_MOST_NAMED]
            ]
            others = f" and {len(lacking) - _MOST_NAMED} more" if len(lacking) > _MOST_NAMED else ""
            raise UserError(
                f"the frame lacks columns that the bundle reads: {', '.join(named)}{others}. Name them as "
                "`training_table` does. A value that is not known needs a column too, of nulls."
            )

    def fields(self, codes: Mapping[str, list[Scalar]], known: Collection[str]) -> pl.DataFrame:
        """The `known` fields and any that look like renamed ones, as a history is scanned: a column for each kind."""
        columns = {fold(table_column("field", name, self._features)): name for name in known}
        alike = set(map(letters_of, known))
        for name in self._names:
            if letters_of(name) in alike and fold(table_column("field", name, self._features)) == name:
                columns.setdefault(name, name)
        sent = {
            attribute_column(kind_of(part.dtype) or "text", name): part
            for column, name in columns.items()
            if column in self._names
            for part in self._sent(column)
        }
        table = pl.DataFrame(sent or None, height=self.height)
        return without_codes(table.lazy(), codes).collect() if codes and sent else table

    def features(self, features: FeatureSet, fields: pl.DataFrame) -> dict[str, list[pl.Series]]:
        """Each feature, in a column for each kind. Ratios and expressions are computed afresh, as the worker does."""
        found = {name: self._sent(fold(table_column("feature", name, self._features))) for name in velocities(features)}

        def sent(name: str) -> list[pl.Series]:
            return [self._times()] if name == TIME else found.get(name) or columns_of(fields, name)

        derived = DerivedFeatures(features).on_columns(sent, self.height)
        return {name: found.get(name) or [derived[name]] for name in features}

    def texts(self, name: str) -> pl.Series | None:
        return read_column(self._sent(name), "text").values if name in self._names else None

    def answer(self, results: pl.DataFrame) -> Any:
        """The frame's ids, if it has them, and then the results. A pandas frame gets its own index back."""
        ids = [self._names[name] for name in IDS if name in self._names]
        if not self._is_pandas:
            return pl.DataFrame([*(self._frame.get_column(name) for name in ids), *results])
        columns = {each.name: each.to_list() if each.dtype.is_nested() else each.to_numpy() for each in results}
        return self._frame[ids].assign(**columns)

    def _times(self) -> pl.Series:
        column = self._frame[self._names[TIME]]
        times = cast(pl.Series, pl.from_pandas(column) if self._is_pandas else column)
        if times.dtype != pl.Datetime:
            raise UserError(f"an expression reads `time`, so that column must hold datetimes; found {times.dtype}.")
        return times.dt.epoch("ms")

    def _sent(self, column: str) -> list[pl.Series]:
        name = self._names[column]
        if not self._is_pandas:
            series = self._frame.get_column(name)
            parts = _by_kind(series.to_list()) if series.dtype == pl.Object else split_kinds(series)
        elif (series := self._frame[name]).dtype == object or series.dtype == "category":
            parts = _by_kind(series.astype(object).where(series.notna(), None))
        else:
            parts = [cast(pl.Series, pl.from_pandas(series))]
        if any(part.dtype.is_nested() for part in parts):
            raise UserError(f"the column {name!r} holds lists or structs. Expected numbers, text or booleans.")
        if any(part.dtype == pl.Duration for part in parts):
            raise UserError(f"the column {name!r} holds durations. Give them as numbers, in the unit of training.")
        typed = [part.cast(KIND_TYPES[kind_of(part.dtype) or "text"]) for part in parts]
        return [part.fill_nan(None) if part.dtype.is_float() else part for part in typed]


def _libraries(frame: object) -> Iterable[str]:
    return (kind.__module__.partition(".")[0] for kind in type(frame).__mro__)


def _likeliest(name: str, columns: list[str]) -> str | None:
    prefixed = (column for column in columns if fold(column).endswith(f":{fold(name)}"))
    return next(prefixed, None) or nearest(name, columns, 0.8)


def _by_kind(objects: Iterable[object]) -> list[pl.Series]:
    """Python objects, which may be of several kinds, as a column for each kind."""
    plain = (each.item() if isinstance(each, np.generic) else each for each in objects)
    values: list[Value] = [
        each if each is None or isinstance(each, bool | int | float) else str(each) for each in plain
    ]
    kinds = [None if value is None else kind_of_value(value) for value in values]
    return [
        pl.Series([value if its == kind else None for value, its in zip(values, kinds, strict=True)], dtype=dtype)
        for kind, dtype in KIND_TYPES.items()
        if kind in kinds or kind == "number"
    ]
