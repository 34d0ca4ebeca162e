"""Computes one entity's features, and the summaries that make that quick, from a tape's entries."""

import hashlib
from collections.abc import Sequence
from typing import Any, NamedTuple

import msgspec
import numpy as np

from lendstream.config.features import Velocity
from lendstream.events.values import Scalar
from lendstream.features.fields import EVENT, shorten
from lendstream.features.kernels import Floats, Ints, moments
from lendstream.features.kernels.cells import MISSING, TEXT, TRUE
from lendstream.features.kernels.summaries import sealed_moments, summarise
from lendstream.features.kernels.unpacking import unpack
from lendstream.features.kernels.windows import evaluate
from lendstream.features.online.rows import encode
from lendstream.features.program import PICKING_AGGREGATES, WHOLE_AGGREGATES, build_program

MAX_WITNESS_BYTES = 48_000


class Summary(msgspec.Struct, array_like=True, gc=False):
    """Stands in for a stretch of entries; see `kernels.summaries`. Plain entries are a summary with no moments."""

    witnesses: bytes
    count: int
    moments: bytes = b""
    # Windows up to this long need the stretch's own entries.
    unserved_ms: int = 0


class View(NamedTuple):
    """All that a read at one time needs, taken out of the store."""

    time_ms: int
    # With the time of each one's oldest event.
    parts: list[tuple[int, Summary]]


class Reader:
    def __init__(self, features: dict[str, Velocity], most_distinct: int) -> None:
        self._names, definitions = list(features), list(features.values())
        self._most_distinct = most_distinct
        # The first three are the columns that `unpack` fills by itself.
        columns = list(dict.fromkeys([EVENT, "action", "outcome", *(name for f in definitions for name in f.fields)]))
        codes = {name: code for code, name in enumerate(columns)}
        self._program = build_program(definitions, columns, lambda text: codes.setdefault(shorten(text), len(codes)))
        self._known_texts, self._counts = b"".join(map(encode, codes)), (len(codes), len(columns))
        self._nothing_sealed = np.zeros(len(definitions) * moments.WIDTH)
        self._whole = [at for at, f in enumerate(definitions) if f.aggregate in WHOLE_AGGREGATES]
        self._picked = [at for at, f in enumerate(definitions) if f.aggregate in PICKING_AGGREGATES]
        self.windows_ms: list[int] = self._program.windows_ms.tolist()
        identity = encode([self._known_texts, *(table.tolist() for table in self._program)])
        self.fingerprint = hashlib.blake2b(identity, digest_size=12).digest()

    def load_kernels(self) -> None:
        """Pays for loading, or on a new machine compiling, before the first event does."""
        self.read(View(0, [(0, self.summarise([]))]))

    def read(self, view: View) -> dict[str, Scalar | None]:
        data, (times, cells, texts, _) = self._unpack([part for _, part in view.parts])
        sealed = self._nothing_sealed
        if summarised := [(oldest_ms, part) for oldest_ms, part in view.parts if part.moments]:
            ages_ms = np.array([view.time_ms - oldest_ms for oldest_ms, _ in summarised], np.int64)
            sealed = sealed_moments(self._program, _moments_of([part for _, part in summarised]), ages_ms)
        found = evaluate(self._program, times, cells, np.array([(0, len(times), view.time_ms)]), sealed).ravel()
        values: list[Any] = [number if number == number else None for number in found.view(np.float64).tolist()]
        for at in self._whole:
            values[at] = int(values[at])
        for at in self._picked:
            if (cell := found.item(at)) >= TEXT:
                start, length = texts[cell - TEXT].tolist()
                values[at] = data[start : start + length].decode()
            elif cell > MISSING:
                values[at] = cell == TRUE
        return dict(zip(self._names, values, strict=True))

    def summarise(self, parts: Sequence[Summary]) -> Summary:
        data, (_, cells, _, extents) = self._unpack(parts)
        chosen, reduced, unserved_ms = summarise(self._program, cells, _moments_of(parts), self._most_distinct)
        witnesses = [data[start:stop] for start, stop in extents[chosen != 0].tolist()]
        if sum(map(len, witnesses)) > MAX_WITNESS_BYTES:
            return Summary(b"", 0, unserved_ms=self.windows_ms[-1])
        unserved_ms = max([unserved_ms, *(part.unserved_ms for part in parts)])
        return Summary(b"".join(witnesses), len(witnesses), reduced.tobytes(), unserved_ms)

    def _unpack(self, parts: Sequence[Summary]) -> tuple[bytes, tuple[Ints, Ints, Ints, Ints]]:
        data = b"".join([self._known_texts, *[part.witnesses for part in parts]])
        return data, unpack(np.frombuffer(data, np.uint8), *self._counts, sum([part.count for part in parts]))


def _moments_of(parts: Sequence[Summary]) -> Floats:
    return np.frombuffer(bytearray().join(part.moments for part in parts), np.float64)
