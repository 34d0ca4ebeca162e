"""Estimates the chance that a journey which has fallen silent never resumes."""

import math
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple, Self

import msgspec
import numpy as np
from numpy.typing import NDArray

from lendstream.events.values import fold
from lendstream.models.graphs import Graph
from lendstream.times import MINUTE_MS

GRAPH, DESCRIPTION = "returns.onnx", "returns.json"
# A longer gap between two actions is a pause, after which a new visit begins.
PAUSE_MS = 30 * MINUTE_MS


class Silence(NamedTuple):
    """A silent journey, in the few figures that the engine keeps as it goes."""

    silence_ms: int
    last_action: str
    step: int
    pauses: int
    # Actions since the last pause.
    visit_steps: int
    # From the first action to the last.
    elapsed_ms: int
    # The drop-off model's last score.
    p_dropoff: float | None


class ActionRates(NamedTuple):
    """How often an action is a leaver's last, and how often a pause follows it from which the person returns."""

    leaving: float
    pausing: float


class Description(msgspec.Struct, frozen=True):
    # By folded action.
    actions: dict[str, ActionRates]
    usual: ActionRates
    intercept: float


def encode_silences(silences: Sequence[Silence], description: Description) -> NDArray[np.float32]:
    rows = []
    for each in silences:
        rates = description.actions.get(fold(each.last_action), description.usual)
        journey = each.step, each.pauses, each.visit_steps, each.elapsed_ms
        p_dropoff = math.nan if each.p_dropoff is None else each.p_dropoff
        rows.append((each.silence_ms, *rates, rates.leaving / rates.pausing, *journey, p_dropoff))
    return np.array(rows, np.float32)


class ReturnModel:
    def __init__(self, graph: Graph, description: Description) -> None:
        self._graph, self._description = graph, description

    @classmethod
    def load(cls, folder: Path) -> Self | None:
        """None if the folder has none, as in a bundle of format 1."""
        if not (folder / DESCRIPTION).exists():
            return None
        return cls(Graph(folder / GRAPH), msgspec.json.decode((folder / DESCRIPTION).read_bytes(), type=Description))

    def score(self, silences: Sequence[Silence]) -> list[float]:
        """Each one's `p_no_return`."""
        if not silences:
            return []
        (margins,) = self._graph.run(values=encode_silences(silences, self._description))
        return [1 / (1 + math.exp(-self._description.intercept - margin)) for margin in margins[:, 0].tolist()]
