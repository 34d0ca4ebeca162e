"""Loads a history's events as the columns of cells that the kernels read."""

import os
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from itertools import pairwise
from typing import Self, TypeVar

import numpy as np
import polars as pl
from numpy.typing import NDArray

from lendstream.config.features import Velocity
from lendstream.events.topics import APPLICATIONS
from lendstream.features.fields import OWN_FIELDS
from lendstream.features.kernels import Ints, moments
from lendstream.features.kernels.cells import FALSE, MISSING, TEXT
from lendstream.features.kernels.ordering import Ids, group_by_entity, sort_each_entity
from lendstream.features.kernels.windows import evaluate
from lendstream.features.program import build_program
from lendstream.history.columns import KINDS, Kind, attribute_column
from lendstream.history.reader import History

Item = TypeVar("Item")
Result = TypeVar("Result")
# About this many events are evaluated at a time, so that they stay in the processor's cache.
_BATCH_EVENTS = 16_384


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

    def code(self, text: str) -> int:
        return int(pl.Series([text]).cast(self._dtype).to_physical().item())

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
        return pl.coalesce(*cells, pl.repeat(MISSING, pl.len(), dtype=pl.Int64) if not cells else MISSING)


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

    def evaluate(self, features: Sequence[Velocity], *, threaded: bool = False) -> Ints:
        """A cell for each feature and application."""
        program = build_program(features, self.fields, self.dictionary.code)
        found = np.full((len(features), self.application_count), MISSING)
        nothing_sealed = np.zeros(len(features) * moments.WIDTH)

        def run(batch: tuple[int, int]) -> None:
            part = slice(*batch)
            found[:, self.askers[part]] = evaluate(program, self.times, self.cells, self.queries[part], nothing_sealed)

        starts = np.flatnonzero(np.diff(self.queries[:, 0] // _BATCH_EVENTS, prepend=-1)).tolist()
        batches = pairwise([*starts, len(self.queries)])
        in_threads(run, batches) if threaded else list(map(run, batches))
        return found

    def only(self, wanted: NDArray[np.bool_], fields: Sequence[str]) -> Self:
        """The wanted events, with just these fields."""
        rows = np.flatnonzero(wanted)
        before = np.concatenate([[0], np.cumsum(wanted)])
        queries = np.column_stack([before[self.queries[:, 0]], before[self.queries[:, 1]], self.queries[:, 2]])
        cells = self.cells[np.ix_([self.fields.index(field) for field in fields], rows)]
        return type(self)(
            list(fields), self.times[rows], cells, self.dictionary, queries, self.askers, self.application_count
        )


def load_events(
    history: History, applications: pl.DataFrame, topic: str, by: str, fields: Sequence[str], *, order_ties: bool
) -> EntityEvents:
    """`applications` are scanned ones, in time order. Only `first` and `last` need equal times put in order."""
    dictionary, entities = Dictionary(), Dictionary()
    events = history.scan(topic)
    schema = events.collect_schema()
    asked = applications.select(entities.cells(field_columns(APPLICATIONS, by, applications.schema))).to_series()
    known = asked.filter(asked != MISSING).unique(maintain_order=True)
    loaded = events.select(
        "time",
        *(["event_id"] if order_ties else []),
        _number(entities.cells(field_columns(topic, by, schema)), known).alias("entity"),
        *(dictionary.cells(field_columns(topic, field, schema)).alias(str(at)) for at, field in enumerate(fields)),
    ).collect()

    times, owners = loaded["time"].to_numpy(writable=True), loaded["entity"].to_numpy(writable=True)
    offsets = np.concatenate([[0], np.cumsum(np.bincount(owners + 1, minlength=len(known) + 1)[1:])])
    rows = np.empty(offsets[-1], np.int64)
    group_by_entity(owners, offsets.copy(), rows)
    ids = _ids(loaded["event_id"]) if order_ties else None
    in_threads(lambda at: sort_each_entity(rows, offsets[at : at + 4097], times, ids), range(0, len(known), 4096))
    gathered = np.empty((len(fields) + 1, len(rows)), np.int64)
    sources = ["time", *map(str, range(len(fields)))]
    in_threads(lambda at: loaded[sources[at]].to_numpy().take(rows, out=gathered[at], mode="clip"), range(len(sources)))

    asked_numbers = pl.select(_number(pl.lit(asked), known)).to_series().to_numpy()
    askers = np.argsort(asked_numbers, kind="stable")[np.count_nonzero(asked_numbers < 0) :]
    entity = asked_numbers[askers]
    queries = np.column_stack([offsets[entity], offsets[entity + 1], applications["time"].to_numpy()[askers]])
    return EntityEvents(list(fields), gathered[0], gathered[1:], dictionary, queries, askers, len(applications))


def _number(entity: pl.Expr, known: pl.Series) -> pl.Expr:
    """Its place among the known entities, or -1."""
    return entity.replace_strict(known, pl.int_range(len(known), eager=True), default=-1, return_dtype=pl.Int64)


def _ids(event_ids: pl.Series) -> Ids:
    _, offsets, data = event_ids.rechunk().to_arrow(compat_level=pl.CompatLevel.oldest()).buffers()
    bounds = np.frombuffer(offsets, np.int64).copy()
    return Ids(np.frombuffer(memoryview(data).toreadonly(), np.uint8), bounds[:-1], bounds[1:])
