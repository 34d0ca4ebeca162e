"""Loads a history's events as the columns of cells that the kernels read."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Self

import numpy as np
import polars as pl

from lendstream.config.features import Velocity
from lendstream.events.topics import APPLICATIONS
from lendstream.events.values import Scalar
from lendstream.features.fields import OWN_FIELDS
from lendstream.features.kernels import Ints, moments
from lendstream.features.kernels.cells import FALSE, MISSING, TEXT
from lendstream.features.kernels.ordering import Ids, Rows, group_by_entity, has_ties, scatter, sort_events
from lendstream.features.kernels.windows import evaluate
from lendstream.features.offline.parallel import in_threads
from lendstream.features.program import build_program, cell_of
from lendstream.history.columns import KINDS, Kind, attribute_column
from lendstream.history.reader import History

# About this many events are evaluated at a time, so that they stay in the processor's cache.
_BATCH_EVENTS = 16_384
# One feature reads few columns, and does too little in a small batch to pay for the call.
_LONE_BATCH_EVENTS = 65_536
_BATCH_ENTITIES = 4096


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
                cells.append(_unsigned_zero(column).reinterpret(dtype=pl.Int64))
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
        kind: pl.Enum(applications.select(_as_text(kind, value).drop_nulls().unique(maintain_order=True)).to_series())
        for kind, value in named.items()
    }
    entity_count = sum(len(values.categories) for values in known.values())
    places = _entity_numbers(events, field_columns(topic, by, schema), known)
    rows, offsets = group_by_entity(places, entity_count)
    table = _arranged(events, [field_columns(topic, field, schema) for field in fields], dictionary, places, len(rows))

    def sort(ids: Ids | None) -> None:
        starts = range(0, entity_count, _BATCH_ENTITIES)
        in_threads(lambda at: sort_events(table, rows, offsets[at : at + _BATCH_ENTITIES + 1], ids), starts)

    sort(None)
    # Ids are most of a history's bytes, so they are read only if the order of equal times can matter.
    if any(has_ties(table[0], table[1 + fields.index(field)], offsets) for field in picked):
        sort(_ids(events.select("event_id").collect().to_series(), rows[:-1]))

    asked = _entity_numbers(applications.lazy(), named, known)
    askers = np.argsort(asked, kind="stable")[: np.count_nonzero(asked < entity_count)]
    entity = asked[askers]
    queries = np.column_stack([offsets[entity], offsets[entity + 1], applications["time"].to_numpy()[askers]])
    return EntityEvents(list(fields), table[0], table[1:], dictionary, queries, askers, len(applications))


def _arranged(
    events: pl.LazyFrame, fields: list[dict[Kind, pl.Expr]], dictionary: Dictionary, places: Rows, width: int
) -> Ints:
    """A row of times and one of cells for each field, with each event in its place."""
    cells = [dictionary.cells(columns).alias(str(at)) for at, columns in enumerate(fields)]
    table = np.empty((len(fields) + 1, width), np.int64)
    for batch in events.select("time", *cells).collect_batches():
        for target, column in zip(table, batch, strict=True):
            scatter(_read_only(column.to_numpy()), places, target)
        places = places[len(batch) :]
    return table


def _entity_numbers(events: pl.LazyFrame, columns: dict[Kind, pl.Expr], known: dict[Kind, pl.Enum]) -> Rows:
    """The place of each event's entity among the known ones of all kinds. Any other entity comes after them."""
    numbers, first = [], 0
    for kind, values in known.items():
        if kind in columns:
            numbers.append(
                _as_text(kind, columns[kind]).cast(values, strict=False).to_physical().cast(pl.UInt32) + first
            )
        first += len(values.categories)
    return events.select(_first_present(numbers, first).cast(pl.UInt32)).collect().to_series().to_numpy(writable=True)


def _as_text(kind: Kind, column: pl.Expr) -> pl.Expr:
    return (_unsigned_zero(column) if kind == "number" else column).cast(pl.String)


def _unsigned_zero(number: pl.Expr) -> pl.Expr:
    return pl.when(number == 0).then(0.0).otherwise(number)


def _read_only(array: Ints) -> Ints:
    """Numba would compile a kernel a second time for arrays that differ in this."""
    array.flags.writeable = False
    return array


def _first_present(options: list[pl.Expr], otherwise: int) -> pl.Expr:
    return pl.coalesce(*options, otherwise) if options else pl.repeat(otherwise, pl.len(), dtype=pl.Int64)


def _ids(event_ids: pl.Series, rows: Rows) -> Ids:
    _, offsets, data = event_ids.rechunk().to_arrow(compat_level=pl.CompatLevel.oldest()).buffers()
    bounds = np.frombuffer(offsets, np.int64)
    return Ids(np.frombuffer(memoryview(data).toreadonly(), np.uint8), bounds[rows], bounds[1:][rows])
