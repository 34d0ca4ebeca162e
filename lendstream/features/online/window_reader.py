"""Computes one entity's features from its stored entries, and the summaries that make that quick."""

import hashlib
import struct
from collections.abc import Callable, Mapping, Sequence
from itertools import compress, count
from typing import Any, NamedTuple

import msgspec
import numpy as np

from lendstream.config.features import Velocity
from lendstream.events.values import NO_VALUE, Scalar, fold
from lendstream.features.fields import EVENT
from lendstream.features.kernels import Floats, Ints, moments
from lendstream.features.kernels.cells import AS_NUMBER, COMPARABLE, MISSING, TEXT, TRUE, read_texts, texts_to_read
from lendstream.features.kernels.summaries import sealed_moments, summarise
from lendstream.features.kernels.unpacking import unpack
from lendstream.features.kernels.windows import evaluate
from lendstream.features.online.rows import encode
from lendstream.features.program import (
    PICKING_AGGREGATES,
    TOPIC,
    WHOLE_AGGREGATES,
    build_program,
    columns_of,
    text_cell,
)

_MAX_RETAINED_BYTES = 48_000
_MAX_CACHED_TEXTS = 2**15
_STAND_INS = np.array([1e100, -1e100]).view(np.int64).tolist()
_NO_ROWS = np.empty(0, np.int64)


class Summary(msgspec.Struct, array_like=True, gc=False):
    """Stands in for a stretch of entries; see `kernels.summaries`. Plain entries are a summary with no moments."""

    entries: bytes
    count: int
    moments: bytes = b""
    # Windows up to this long need the stretch's own entries.
    unserved_ms: int = 0


class View(NamedTuple):
    """All that a read at one time needs, taken out of the store."""

    time_ms: int
    # With the time of each one's oldest event.
    parts: list[tuple[int, Summary]]


class FeatureValues(dict[str, Scalar | None]):
    """The features of one read, by name."""

    # Those that had to skip a value, because it was meant as a number but cannot be read as one.
    doubtful: Sequence[str] = ()


class _Unpacked(NamedTuple):
    data: bytes
    times: Ints
    # A row for each field as it was sent, and one for each column as the program reads it.
    sent: Ints
    cells: Ints
    # The (start, stop) in the data of each text as it was sent, and of each entry.
    texts: Ints
    entries: Ints


class _TextCache(dict[bytes, bytes]):
    """Each stored text's two cells, packed for `read_texts`. The texts that the program names keep their codes."""

    def __init__(self, known: Mapping[str, int]) -> None:
        self._codes, self._unused = dict(known), count(len(known))

    def __missing__(self, stored: bytes) -> bytes:
        cells = (text_cell(stored.decode(), reading, self._code) for reading in (COMPARABLE, AS_NUMBER))
        packed = self[stored] = struct.pack("2q", *cells)
        return packed

    def _code(self, text: str) -> int:
        return self._codes.setdefault(text, next(self._unused))


class Reader:
    """Evaluates the features of one kind of entity."""

    def __init__(self, features: dict[str, Velocity], most_distinct: int) -> None:
        self._names, definitions = list(features), list(features.values())
        self._most_distinct = most_distinct
        columns = [TOPIC, *columns_of(definitions)]
        # The first three are the fields that `unpack` fills by itself.
        fields = list(dict.fromkeys([EVENT, "action", "outcome", *(column.field for column in columns)]))
        self._plan = np.array([(fields.index(column.field), column.reading) for column in columns], np.int64)
        self._numeric = np.flatnonzero(self._plan[:, 1] == AS_NUMBER)
        self._codes = codes = {name: code for code, name in enumerate(fields)}
        rows = {column: row for row, column in enumerate(columns)}
        self._program = build_program(definitions, rows, lambda text: codes.setdefault(text, len(codes)))
        self._known_texts, self._counts = b"".join(map(encode, codes)), (len(codes), len(fields))
        self._cache = _TextCache(codes)
        self._nothing_sealed = np.zeros(len(definitions) * moments.WIDTH)
        self._whole = [at for at, f in enumerate(definitions) if f.aggregate in WHOLE_AGGREGATES]
        self._picked = [at for at, f in enumerate(definitions) if f.aggregate in PICKING_AGGREGATES]
        self.windows_ms: list[int] = self._program.windows_ms.tolist()
        identity = encode([self._known_texts, *(table.tolist() for table in (self._plan, *self._program))])
        # Stored with each summary, which serves only a reader with the same one.
        self.fingerprint = hashlib.blake2b(identity, digest_size=12).digest()

    def load_kernels(self) -> None:
        """Loads the kernels, or on a new machine compiles them, so that the first event does not wait for that."""
        self.read(View(0, [(0, self.summarise([]))]))

    def read(self, view: View) -> FeatureValues:
        events = self._unpack([part for _, part in view.parts])
        data, times, texts = events.data, events.times, events.texts
        sealed = self._nothing_sealed
        if summarised := [(oldest_ms, part) for oldest_ms, part in view.parts if part.moments]:
            ages_ms = np.array([view.time_ms - oldest_ms for oldest_ms, _ in summarised], np.int64)
            sealed = sealed_moments(self._program, _moments_of([part for _, part in summarised]), ages_ms)
        query = np.array([(0, len(times), view.time_ms, 0, 0)])

        def evaluate_on(cells: Ints) -> Ints:
            return evaluate(self._program, times, cells, query, _NO_ROWS, sealed).ravel()

        found = evaluate_on(events.cells)
        values: list[Any] = [number if number == number else None for number in found.view(np.float64).tolist()]
        for at in self._whole:
            values[at] = int(values[at])
        for at in self._picked:
            if (cell := found.item(at)) >= TEXT:
                start, stop = texts[cell - TEXT].tolist()
                values[at] = data[start:stop].decode()
            elif cell > MISSING:
                values[at] = cell == TRUE
        read = FeatureValues(zip(self._names, values, strict=True))
        if len(self._numeric) and events.sent[self._plan[self._numeric, 0]].max(initial=0) >= TEXT:
            read.doubtful = self._doubtful(events, found, evaluate_on)
        return read

    def _doubtful(self, events: _Unpacked, found: Ints, evaluate_on: Callable[[Ints], Ints]) -> list[str]:
        """The features that would differ if each unreadable number were a very high one, or a very low one."""
        sent = events.sent[self._plan[self._numeric, 0]]
        skipped = (sent >= TEXT) & (events.cells[self._numeric] == MISSING)
        for code in np.unique(sent[skipped]).tolist():
            start, stop = events.texts[code - TEXT].tolist()
            if fold(events.data[start:stop].decode()) in NO_VALUE:
                skipped &= sent != code
        differs = np.zeros(len(found), bool)
        for stand_in in _STAND_INS if skipped.any() else ():
            cells = events.cells.copy()
            cells[self._numeric] = np.where(skipped, stand_in, cells[self._numeric])
            differs |= evaluate_on(cells) != found
        return list(compress(self._names, differs))

    def summarise(self, parts: Sequence[Summary]) -> Summary:
        events = self._unpack(parts)
        chosen, reduced, unserved_ms = summarise(self._program, events.cells, _moments_of(parts), self._most_distinct)
        retained = [events.data[start:stop] for start, stop in events.entries[chosen != 0].tolist()]
        if sum(map(len, retained)) > _MAX_RETAINED_BYTES:
            return Summary(b"", 0, unserved_ms=self.windows_ms[-1])
        unserved_ms = max([unserved_ms, *(part.unserved_ms for part in parts)])
        return Summary(b"".join(retained), len(retained), reduced.tobytes(), unserved_ms)

    def _unpack(self, parts: Sequence[Summary]) -> _Unpacked:
        data = b"".join([self._known_texts, *[part.entries for part in parts]])
        entry_count = sum([part.count for part in parts])
        times, sent, texts, entries = unpack(np.frombuffer(data, np.uint8), *self._counts, entry_count)
        places, extents = texts_to_read(sent, self._plan, texts)
        # Codes have to agree only within one read, so the cache can start again between two.
        if len(cache := self._cache) > _MAX_CACHED_TEXTS:
            cache = self._cache = _TextCache(self._codes)
        readings = np.frombuffer(b"".join([cache[data[start:stop]] for start, stop in extents.tolist()]), np.int64)
        return _Unpacked(data, times, sent, read_texts(sent, self._plan, places, readings), texts, entries)


def _moments_of(parts: Sequence[Summary]) -> Floats:
    return np.frombuffer(bytearray().join(part.moments for part in parts), np.float64)
