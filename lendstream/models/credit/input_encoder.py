"""Turns an application's fields and features into the numbers that the models read."""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Literal

import numpy as np
import polars as pl
from pydantic import BaseModel

from lendstream.events.values import Value, as_category
from lendstream.history.columns import Kind
from lendstream.history.typed_columns import Reader, read_or_none
from lendstream.models.attributes import AttributeReader, Categories, number_or_none
from lendstream.models.credit import encoding_kernels as kernels
from lendstream.models.credit.encoding_kernels import Floats

Source = Literal["field", "feature"]

_CHUNK_ROWS = 50_000
_NAN = float("nan")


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

    @property
    def column(self) -> str:
        return column_name(self.source, self.name)

    def reader(self) -> Reader:
        """Reads a value as this input's kind, and a known category as it is spelt here. Unreadable is missing."""
        if self.kind != "text":
            return number_or_none if self.kind == "number" else partial(read_or_none, "flag")
        known = Categories(self.categories)
        return lambda value: as_category(value) if (found := known.find(value)) is None else found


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
        self._centres = np.array([centre for item in inputs for centre in item.terms.values()], np.float32)
        self._ranks = (
            np.cumsum([0, *(len(item.knots) for item in inputs)]),
            np.array([knot for item in inputs for knot in item.knots], np.float64),
            np.array([score for item in inputs for score in item.scores], np.float64),
        )
        self._codes: list[dict[Value, int]] = [
            {category: code for code, category in enumerate(item.categories)} for item in inputs
        ]
        self._fields = AttributeReader([(item.name, item.reader()) for item in inputs if item.source == "field"])
        self._features = [(item.name, item.reader()) for item in inputs if item.source == "feature"]
        self._categories = [(index, self._codes[index]) for index, item in enumerate(inputs) if item.kind != "number"]

    def pick(self, fields: Mapping[str, Value], features: Mapping[str, Value]) -> list[Value]:
        """One application's inputs, in order, each read by its kind. Fields come before features."""
        return self._fields.read(fields) + [read(features.get(name)) for name, read in self._features]

    def values_of_rows(self, rows: Sequence[list[Value]]) -> Floats:
        """The values of rows as `pick` gives them."""
        raw = []
        for row in rows:
            numbers = [_NAN if value is None else value for value in row]
            for index, codes in self._categories:
                if (value := row[index]) is not None:
                    numbers[index] = codes.get(value, len(codes))
            raw.append(numbers)
        return kernels.to_values(np.array(raw, np.float64), *self._ranks)

    def values_of_table(self, table: pl.DataFrame) -> Floats:
        columns = []
        for item, codes in zip(self.inputs, self._codes, strict=True):
            column = pl.col(item.column)
            if item.kind != "number":
                code = column.replace_strict(codes, default=len(codes), return_dtype=pl.Float64)
                column = pl.when(column.is_not_null()).then(code)
            columns.append(column.cast(pl.Float64).alias(item.column))
        values = np.empty((len(table), len(columns)), np.float32)
        for start in range(0, len(table), _CHUNK_ROWS):
            raw = table.slice(start, _CHUNK_ROWS).select(columns).to_numpy(order="c", writable=True)
            values[start : start + len(raw)] = kernels.to_values(raw, *self._ranks)
        return values

    def design(self, values: Floats) -> Floats:
        return kernels.to_design(values, self.sources, self.shapes, self._centres)
