"""Scores journeys action by action, through the exported graph."""

import hashlib
from collections.abc import Sequence
from pathlib import Path
from typing import Self

import msgspec
import numpy as np
from numpy.typing import NDArray

from lendstream.events.decoding import Event
from lendstream.models.dropoff.action_encoder import Encoder, Vocabulary
from lendstream.models.dropoff.memory import MARK_BYTES, MemoryLayout
from lendstream.models.dropoff.trail_kernel import Codes
from lendstream.models.graphs import Graph

GRAPH, DESCRIPTION = "step.onnx", "model.json"
# The output layer takes rows four at a time, and rounds any left over differently.
_ROW_MULTIPLE = 4


class Description(msgspec.Struct, frozen=True):
    vocabulary: Vocabulary
    members: int
    units: int


class DropoffScorer:
    def __init__(self, graph: Graph, description: Description, mark: bytes) -> None:
        self.vocabulary = description.vocabulary
        self._graph = graph
        self._encoder = Encoder(description.vocabulary)
        self._layout = MemoryLayout(mark, (description.members, description.units))

    @classmethod
    def load(cls, folder: Path) -> Self:
        description = (folder / DESCRIPTION).read_bytes()
        mark = hashlib.blake2b((folder / GRAPH).read_bytes() + description, digest_size=MARK_BYTES).digest()
        return cls(
            Graph(folder / GRAPH, row_multiple=_ROW_MULTIPLE), msgspec.json.decode(description, type=Description), mark
        )

    def score(
        self, memories: Sequence[bytes], journeys: Sequence[int], events: Sequence[Event]
    ) -> tuple[list[bytes], list[float]]:
        """The new memories, and each event's `p_dropoff`.

        `events[i]` is the next action of the journey whose memory is `memories[journeys[i]]`. A new journey's memory
        is empty. A journey may appear many times, and its memory may have been written by any other model.
        """
        if not events:
            return list(memories), []
        records, foreign = self._layout.unpack(memories)
        states, trails = records["state"], records["trail"]
        if foreign:
            self._advance(states, *self._encoder.adopt(trails, foreign))
        indices = np.array(journeys, np.int64)
        codes = self._encoder.encode_events(trails, indices, events)
        if journeys == list(range(len(memories))):
            # One action each, as is usual live, needs no rounds.
            scores, states[:] = self._graph.run(codes=codes, state=states)
        else:
            scores = self._advance(states, indices, codes)
        return self._layout.pack(records), scores.tolist()

    def _advance(self, states: NDArray[np.int16], journeys: NDArray[np.int64], codes: Codes) -> NDArray[np.float32]:
        scores = np.empty(len(journeys), np.float32)
        for rows in _rounds(journeys):
            owners = journeys[rows]
            scores[rows], states[owners] = self._graph.run(codes=codes.take(rows, axis=0), state=states[owners])
        return scores


def _rounds(journeys: NDArray[np.int64]) -> list[NDArray[np.int64]]:
    """The rows of every journey's first action in the batch, then those of the second ones, and so on."""
    order = journeys.argsort(kind="stable")
    grouped = journeys[order]
    turns = np.arange(len(order)) - grouped.searchsorted(grouped)
    rows, ends = order[turns.argsort(kind="stable")], np.bincount(turns).cumsum().tolist()
    return [rows[start:end] for start, end in zip([0, *ends], ends, strict=False)]
