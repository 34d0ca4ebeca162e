"""Runs an imported model's graph on encoded values. It needs only ONNX Runtime, whatever the model was made with."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray
from pydantic import BaseModel

from lendstream.models.credit.encoding_kernels import Floats
from lendstream.models.credit.input_encoder import Input
from lendstream.models.graphs import Graph

WIRING, GRAPH = "imported.json", "imported.onnx"
# As a converted scikit-learn encoder spells the category of missing values.
MISSING_TEXT = "nan"
# A forest can give a probability of exactly 0 or 1, whose log-odds are infinite.
_LEAST_PROBABILITY = 1e-7

PortType = Literal["float32", "float64", "int64", "bool", "object"]


class Port(BaseModel, frozen=True):
    """One of the graph's inputs. `object` is text."""

    name: str
    dtype: PortType
    columns: list[int]
    """The places of the model's inputs that it takes."""
    is_flat: bool = False


class Wiring(BaseModel, frozen=True):
    """The layout of `credit/imported.json`."""

    ports: list[Port]
    base_log_odds: float | None = None
    """If set, the graph gives log-odds to add to this. Otherwise its last column is a probability."""
    if_missing: dict[int, float] = {}
    """By an input's place, what stands in for a missing value, where the model cannot take one."""
    if_unknown: dict[int, float | None] = {}
    """Likewise for a category that the model does not know. None makes it a missing value."""


class ImportedModel:
    """From rows of values to a column of log-odds of default."""

    def __init__(self, graph: Graph, wiring: Wiring, inputs: Sequence[Input]) -> None:
        self._graph, self._wiring, self._inputs = graph, wiring, inputs
        # After an input's own texts come one for an unknown category, and one for a missing value.
        self._texts = [
            np.array([*map(str, item.categories), "\N{REPLACEMENT CHARACTER}", MISSING_TEXT], object) for item in inputs
        ]

    @classmethod
    def load(cls, folder: Path, inputs: Sequence[Input]) -> "ImportedModel":
        return cls(Graph(folder / GRAPH), Wiring.model_validate_json((folder / WIRING).read_bytes()), inputs)

    def __call__(self, values: Floats) -> Floats:
        wiring, values = self._wiring, values.copy()
        for column, stand_in in wiring.if_unknown.items():
            is_unknown = values[:, column] == len(self._inputs[column].categories)
            values[is_unknown, column] = np.nan if stand_in is None else stand_in
        for column, stand_in in wiring.if_missing.items():
            values[np.isnan(values[:, column]), column] = stand_in
        (output,) = self._graph.run(**{port.name: self._fed(port, values) for port in wiring.ports})
        last = output.reshape(len(values), -1)[:, -1:].astype(np.float64)
        if wiring.base_log_odds is not None:
            return (last + wiring.base_log_odds).astype(np.float32)
        # Anything that is no probability becomes NaN, which the import refuses.
        risk = np.where(abs(last - 0.5) <= 0.5 + 1e-5, last.clip(_LEAST_PROBABILITY, 1 - _LEAST_PROBABILITY), np.nan)
        log_odds: Floats = np.log(risk / (1 - risk)).astype(np.float32)
        return log_odds

    def _fed(self, port: Port, values: Floats) -> NDArray[Any]:
        if port.dtype == "object":
            codes = np.nan_to_num(values[:, port.columns], nan=-1).astype(np.intp)
            fed = np.column_stack([self._texts[column][own] for column, own in zip(port.columns, codes.T, strict=True)])
        else:
            fed = np.ascontiguousarray(values[:, port.columns], port.dtype)
        return fed.ravel() if port.is_flat else fed
