"""Turns an application's fields and features into the numbers that the models read."""

from collections.abc import Mapping, Sequence
from functools import lru_cache, partial
from typing import Literal

import numpy as np
import polars as pl
from numpy.typing import NDArray
from pydantic import BaseModel

from lendstream.events.values import Value, as_category
from lendstream.history.columns import Kind
from lendstream.history.typed_columns import Reader, read_or_none
from lendstream.models.attributes import AttributeReader, Categories, RowReader, number_or_none
from lendstream.models.credit import encoding_kernels as kernels
from lendstream.models.credit.encoding_kernels import Doubles, Floats, Indexes

Source = Literal["field", "feature"]

_CHUNK_ROWS = 50_000


def column_name(source: Source, name: str) -> str:
    """An input's column in a training set.

    The prefix keeps a field apart from a feature, and keeps Polars from reading a lender's name as a pattern.
    """
    return f"{source}:{name}"


def split_column(column: str) -> tuple[Source, str]:
    source, _, name = column.partition(":")
    return "field" if source == "field" else "feature", name


class Input(BaseModel, frozen=True):
    """One field or feature that the model reads, with its encoding."""

    source: Source
    name: str
    kind: Kind
    knots: list[float] = []
    scores: list[float] = []
    """The normal score of each knot's rank among all applicants."""
    categories: list[bool | str] = []
    """Any other value gets the code after the last."""
    terms: dict[int, float] = {}
    """The shape of each of its columns in the design, and that column's mean."""
    special: list[float] = []
    """A field with special codes is two inputs: a number that lacks them, and a text that holds only them."""
    affects_risk: bool = True
    """If not, only the scores for approval and drawing read it."""
    direction: int = 0
    """1 if the risk of default never falls as the value rises, -1 if it never rises, and 0 for no rule."""
    turn: float | None = None
    """The encoded value at which risk bends. Below it, the direction is the opposite one."""
    is_raw: bool = False
    """Whether a number's value is the number itself, as an imported model needs, and not its normal score."""

    @property
    def column(self) -> str:
        return column_name(self.source, self.name)

    def read(self, table: pl.DataFrame) -> pl.Series:
        """Its column of a training set, as `reader` would read each value."""
        column = table.get_column(self.column)
        if not self.special:
            return column
        column = column.cast(pl.Float64)
        if self.kind == "number":
            return column.replace(self.special, None)
        texts = {code: as_category(code) for code in self.special}
        return column.replace_strict(texts, default=None, return_dtype=pl.String)

    def reader(self) -> Reader:
        """Reads a value as this input's kind, and a known category as it is spelt here. Unreadable is missing."""
        if self.special:
            codes, is_number = set(self.special), self.kind == "number"

            def read(value: Value) -> Value:
                if (number := number_or_none(value)) in codes:
                    return None if is_number else as_category(number)
                return number if is_number else None

            return read
        if self.kind != "text":
            return number_or_none if self.kind == "number" else _remembered(partial(read_or_none, "flag"))
        known = Categories(self.categories)
        return _remembered(lambda value: as_category(value) if (found := known.find(value)) is None else found)


def _remembered(read: Reader) -> Reader:
    return lru_cache(maxsize=2 * kernels.BINS, typed=True)(read)


def _ranks(inputs: Sequence[Input], *, of_raw: bool) -> tuple[Indexes, Doubles, Doubles]:
    """What `to_values` needs to give the normal scores of either the raw inputs or the others."""
    chosen = [item for item in inputs if item.is_raw == of_raw]
    return (
        np.cumsum([0, *(len(item.knots) * (item.is_raw == of_raw) for item in inputs)]),
        np.array([knot for item in chosen for knot in item.knots], np.float64),
        np.array([score for item in chosen for score in item.scores], np.float64),
    )


class Encoder:
    """Encodes inputs in two steps.

    *Values* have a column for each input: a number's normal score, a category's code, or NaN for missing. Trees read
    those. The *design* matrix expands each input into several terms, and linear models and networks read that.
    """

    def __init__(self, inputs: Sequence[Input]) -> None:
        self.inputs = list(inputs)
        self.is_category = np.array([item.kind != "number" for item in inputs])
        self.sources = np.array([index for index, item in enumerate(inputs) for _ in item.terms], np.intp)
        self.shapes = np.array([shape for item in inputs for shape in item.terms], np.intp)
        self.bent = [index for index, item in enumerate(inputs) if item.turn is not None]
        self._turns = np.array([inputs[index].turn for index in self.bent], np.float32)
        self._centres = np.array([centre for item in inputs for centre in item.terms.values()], np.float32)
        self._ranks, self._raw_ranks = _ranks(inputs, of_raw=False), _ranks(inputs, of_raw=True)
        self._has_raw = any(item.is_raw for item in inputs)
        self._codes: list[dict[Value, int]] = [
            {category: code for code, category in enumerate(item.categories)} for item in inputs
        ]
        self._fields = AttributeReader([(item.name, item.reader()) for item in inputs if item.source == "field"])
        self._features = RowReader([(item.name, item.reader()) for item in inputs if item.source == "feature"])
        self._categories = [(index, self._codes[index]) for index, item in enumerate(inputs) if item.kind != "number"]

    def pick(self, fields: Mapping[str, Value], features: Mapping[str, Value]) -> list[Value]:
        """One application's inputs, in order, each read by its kind. Fields come before features."""
        return self._fields.read(fields) + self._features.read(features)

    def values_of_rows(self, rows: Sequence[list[Value]]) -> Floats:
        """The values of rows as `pick` gives them."""
        raw = []
        for row in rows:
            numbers = row.copy()
            for index, codes in self._categories:
                if (value := row[index]) is not None:
                    numbers[index] = codes.get(value, len(codes))
            raw.append(numbers)
        # NumPy reads None as NaN.
        return kernels.to_values(np.array(raw, np.float64), *self._ranks)

    def values_of_table(self, table: pl.DataFrame) -> Floats:
        table = pl.DataFrame({str(index): item.read(table) for index, item in enumerate(self.inputs)})
        columns = []
        for name, item, codes in zip(table.columns, self.inputs, self._codes, strict=True):
            column = pl.col(name)
            if item.kind != "number":
                code = column.replace_strict(codes, default=len(codes), return_dtype=pl.Float64)
                column = pl.when(column.is_not_null()).then(code)
            columns.append(column.cast(pl.Float64).alias(name))
        values = np.empty((len(table), len(columns)), np.float32)
        for start in range(0, len(table), _CHUNK_ROWS):
            raw = table.slice(start, _CHUNK_ROWS).select(columns).to_numpy(order="c", writable=True)
            values[start : start + len(raw)] = kernels.to_values(raw, *self._ranks)
        return values

    def bins(self, values: Floats) -> NDArray[np.uint8]:
        """Each value's bin: of its normal score, or of its category."""
        scores = kernels.to_values(values.astype(np.float64), *self._raw_ranks) if self._has_raw else values
        return kernels.to_bins(scores, self.is_category)

    def for_trees(self, values: Floats) -> Floats:
        """The values, then the bent inputs' up to their turns, then from their turns. Each part has one direction."""
        if not self.bent:
            return values
        bent = values[:, self.bent]
        return np.concatenate((values, np.minimum(bent, self._turns), np.maximum(bent, self._turns)), axis=1)

    def design(self, values: Floats) -> Floats:
        return kernels.to_design(values, self.sources, self.shapes, self._centres)
