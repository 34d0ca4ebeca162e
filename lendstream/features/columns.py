"""Loads a history's events as the columns of cells that the kernels read."""

import os
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Self, TypeVar

import numpy as np
import polars as pl

from lendstream.config.features import Scalar, Velocity
from lendstream.events.topics import APPLICATIONS
from lendstream.features.fields import OWN_FIELDS
from lendstream.features.kernels import Ints, moments
from lendstream.features.kernels.cells import FALSE, MISSING, TEXT
from lendstream.features.kernels.ordering import Ids, group_by_entity, has_ties, place_events, scatter
from lendstream.features.kernels.windows import evaluate
from lendstream.features.program import build_program, cell_of
from lendstream.history.columns import KINDS, Kind, attribute_column
from lendstream.history.reader import History

Item = TypeVar("Item")
Result = TypeVar("Result")
# About this many events are evaluated at a time, so that they stay in the processor's cache.
_BATCH_EVENTS = 16_384
# One feature reads few columns, and does too little in a small batch to pay for the call.
_LONE_BATCH_EVENTS = 65_536
_BATCH_ENTITIES = 4096


def in_threads(work: Callable[[Item], Result], items: Iterable[Item]) -> list[Result]:
    with ThreadPoolExecutor(min(os.cpu_count() or 1, pl.thread_pool_size())) as pool:
        return list(pool.map(work, items))


def field_columns(topic: str, field: str, schema: pl.Schema) -> dict[Kind, pl.Expr]:
    """The field's values of each kind, in a scanned history."""
    if field in OWN_FIELDS[topic]:
        return {"number": pl.col(field).cast(pl.Float64)} if field == "period" else {"text": pl.col(field)}
    return {kind: pl.col(name) for kind in KINDS if (name := attribute_column(kind, field)) in schema}


class Dictionary:
    """Gives each text a code."""

    def __init__(self) -> None:
        self._dtype = pl.Categorical(pl.Categories.random())
        # Polars forgets the codes once no column has them.
        self._holder = pl.Series([""], dtype=self._dtype)
        self._codes: dict[str, int] = {}

    def code(self, text: str) -> int:
        if text not in self._codes:
            self._codes[text] = pl.Series([text]).cast(self._dtype).to_physical().item()
        return self._codes[text]

    def texts(self, codes: pl.Series) -> pl.Series:
        return codes.cast(pl.UInt32).cat.to(self._dtype).cast(pl.String)

    def cells(self, columns: dict[Kind, pl.Expr]) -> pl.Expr:
        cells = []
        for kind, column in columns.items():
            if kind == "number":
                cells.append(pl.when(column == 0).then(0.0).otherwise(column).reinterpret(dtype=pl.Int64))
            elif kind == "text":
                cells.append(column.cast(self._dtype).to_physical().cast(pl.Int64) + TEXT)
            else:
                cells.append(column.cast(pl.Int64) + FALSE)
        return _first_present(cells, MISSING)


@dataclass(frozen=True)
class EntityEvents:
    """One topic's events, sorted by entity and time, and the applications that ask about them."""

    fields: list[str]
    times: Ints
    cells: Ints
    dictionary: Dictionary
    # See `kernels.windows.evaluate`. Applications that lack the entity ask nothing.
    queries: Ints
    # For each query, the row of its application.
    askers: Ints
    application_count: int

    def evaluate(self, features: Sequence[Velocity]) -> Ints:
        """A cell for each feature and application. Several features share out the work among threads."""
        program = build_program(features, self.fields, self.dictionary.code)
        found = np.full((len(features), self.application_count), MISSING)
        nothing_sealed = np.zeros(len(features) * moments.WIDTH)

        def run(batch: tuple[int, int]) -> None:
            part = slice(*batch)
            found[:, self.askers[part]] = evaluate(program, self.times, self.cells, self.queries[part], nothing_sealed)

        alone = len(features) == 1
        batch_of = self.queries[:, 0] // (_LONE_BATCH_EVENTS if alone else _BATCH_EVENTS)
        batches = pairwise([*np.flatnonzero(np.diff(batch_of, prepend=-1)).tolist(), len(self.queries)])
        list(map(run, batches)) if alone else in_threads(run, batches)
        return found

    def matching(self, field: str, choices: Sequence[Scalar]) -> Self:
        """Just the events whose field has one of these values."""
        wanted = np.isin(
            self.cells[self.fields.index(field)], [cell_of(each, self.dictionary.code) for each in choices]
        )
        rows = np.flatnonzero(wanted)
        queries = np.column_stack([np.searchsorted(rows, self.queries[:, :2]), self.queries[:, 2]])
        return replace(self, times=self.times[rows], cells=self.cells.take(rows, axis=1), queries=queries)


def load_events(
    history: History, applications: pl.DataFrame, topic: str, by: str, fields: Sequence[str], picked: Sequence[str]
) -> EntityEvents:
    """`applications` are scanned ones, in time order. `picked` are the fields that `first` or `last` will read."""
    dictionary, events = Dictionary(), history.scan(topic)
    schema = events.collect_schema()
    named = field_columns(APPLICATIONS, by, applications.schema)
    # Numbered in time order, neighbouring entities have their events near each other in the files.
    known = {
        kind: applications.select(value=value.drop_nulls().unique(maintain_order=True)) for kind, value in named.items()
    }
    keys = _with_entity_numbers(events, field_columns(topic, by, schema), known)
    times, places = in_threads(lambda column: column.to_numpy(writable=True), keys)
    rows, offsets = group_by_entity(places, sum(map(len, known.values())))
    cells = [dictionary.cells(field_columns(topic, field, schema)).alias(str(at)) for at, field in enumerate(fields)]
    # Events of entities that nobody asks about keep the place -1, so they all land in a spare last one.
    arranged = np.empty((len(fields) + 1, len(rows) + 1), np.int64)

    def arrange(ids: Ids | None) -> None:
        def sort(at: int) -> None:
            place_events(rows, offsets[at : at + _BATCH_ENTITIES + 1], times, ids, places, arranged[0])

        in_threads(sort, range(0, len(offsets) - 1, _BATCH_ENTITIES))
        done = 0
        for batch in events.select(cells).collect_batches() if fields else ():
            for target, column in zip(arranged[1:], batch, strict=True):
                scatter(_read_only(column.to_numpy()), places[done:], target)
            done += len(batch)

    arrange(None)
    # Ids are most of a history's bytes, so they are read only if the order of equal times can matter.
    if any(has_ties(arranged[0], arranged[1 + fields.index(field)], offsets) for field in picked):
        arrange(_ids(events.select("event_id").collect().to_series()))

    asked = _with_entity_numbers(applications.lazy(), named, known)["entity"].to_numpy()
    askers = np.argsort(asked, kind="stable")[np.count_nonzero(asked < 0) :]
    entity = asked[askers]
    queries = np.column_stack([offsets[entity], offsets[entity + 1], applications["time"].to_numpy()[askers]])
    return EntityEvents(list(fields), arranged[0], arranged[1:], dictionary, queries, askers, len(applications))


def _with_entity_numbers(
    events: pl.LazyFrame, columns: dict[Kind, pl.Expr], known: dict[Kind, pl.DataFrame]
) -> pl.DataFrame:
    """Each event's time, and its entity's place among the known ones of all kinds, or -1."""
    table, numbers, first = events.select("time", **columns), [], 0
    for kind, values in known.items():
        if kind in columns:
            numbered = values.lazy().with_row_index(f"{kind} number", first)
            table = table.join(numbered, left_on=kind, right_on="value", how="left", maintain_order="left")
            numbers.append(pl.col(f"{kind} number").cast(pl.Int64))
        first += len(values)
    return table.select("time", entity=_first_present(numbers, -1)).collect()


def _read_only(array: Ints) -> Ints:
    """Numba would compile a kernel a second time for arrays that differ in this."""
    array.flags.writeable = False
    return array


def _first_present(options: list[pl.Expr], otherwise: int) -> pl.Expr:
    return pl.coalesce(*options, otherwise) if options else pl.repeat(otherwise, pl.len(), dtype=pl.Int64)


def _ids(event_ids: pl.Series) -> Ids:
    _, offsets, data = event_ids.rechunk().to_arrow(compat_level=pl.CompatLevel.oldest()).buffers()
    bounds = np.frombuffer(offsets, np.int64).copy()
    return Ids(np.frombuffer(memoryview(data).toreadonly(), np.uint8), bounds[:-1], bounds[1:])
