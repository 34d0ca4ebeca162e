"""Loads a history's events as the columns of cells that the kernels read, sorted by entity and time."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Self

import numpy as np
import polars as pl

from lendstream.config.features import APPLICANT, Velocity
from lendstream.events.inputs import MOVED
from lendstream.events.topics import ACTIVITY, APPLICATIONS
from lendstream.events.values import Scalar, comparable
from lendstream.features.fields import APPLICATION, kept_text
from lendstream.features.kernels import Ints, moments
from lendstream.features.kernels.cells import AS_NUMBER, AS_SENT, EXACT, FALSE, MISSING, TEXT
from lendstream.features.kernels.sorting import Ids, Rows, group_by_entity, has_ties, scatter, sort_events
from lendstream.features.kernels.windows import OWN_START, OWN_STOP, START, STOP, evaluate
from lendstream.features.offline import in_threads
from lendstream.features.offline.field_values import entity_keys, field_columns, scan_fields, sent_values
from lendstream.features.program import Column, build_program, cell_of, compared_column, matching_values, text_cell
from lendstream.history.columns import Kind
from lendstream.history.reader import History

# These name one version of one application.
VERSION_KEY = (APPLICATION, APPLICANT, "revision")
# About this many events are evaluated at a time, so that they stay in the processor's cache.
_BATCH_EVENTS = 16_384
# One feature reads few columns, and does too little in a small batch to pay for the call.
_LONE_BATCH_EVENTS = 65_536
_BATCH_ENTITIES = 4096


class Dictionary:
    """Gives each text a code."""

    def __init__(self) -> None:
        self._dtype = pl.Categorical(pl.Categories.random())
        # Polars forgets the codes once no column has them.
        self._holder = pl.Series([""], dtype=self._dtype)
        self._codes: dict[str, int] = {}

    def code(self, text: str) -> int:
        if text not in self._codes:
            self._learn([text])
        return self._codes[text]

    def texts(self, codes: pl.Series) -> pl.Series:
        return codes.cast(pl.UInt32).cat.to(self._dtype).cast(pl.String)

    def cells(self, columns: dict[Kind, pl.Expr]) -> pl.Expr:
        """A field's values as they were sent."""
        cells = []
        for kind, column in columns.items():
            if kind == "number":
                cells.append(pl.when(column == 0).then(0.0).otherwise(column).reinterpret(dtype=pl.Int64))
            elif kind == "text":
                cells.append(column.cast(self._dtype).to_physical().cast(pl.Int64) + TEXT)
            else:
                cells.append(column.cast(pl.Int64) + FALSE)
        return pl.coalesce(*cells, MISSING) if cells else pl.repeat(MISSING, pl.len(), dtype=pl.Int64)

    def read_texts(self, cells: Ints, column: Column) -> None:
        """Replaces the cell of each text, as it was sent, with the cell that the column reads it as."""
        is_text = cells >= TEXT
        codes = cells[is_text] - TEXT
        used = np.flatnonzero(np.bincount(codes))
        texts = [kept_text(column.field, text) for text in self.texts(pl.Series(used))]
        if column.reading == AS_SENT:
            read = np.where([comparable(text) is None for text in texts], MISSING, used + TEXT)
        else:
            if column.reading != AS_NUMBER:
                self._learn([meaning for meaning in map(comparable, texts) if isinstance(meaning, str)])
            read = np.array([text_cell(text, column.reading, self.code) for text in texts], np.int64)
        if (read != used + TEXT).any():
            by_code = np.empty(used[-1] + 1, np.int64)
            by_code[used] = read
            cells[is_text] = by_code[codes]

    def _learn(self, texts: list[str]) -> None:
        codes = pl.Series(texts, dtype=pl.String).cast(self._dtype).to_physical()
        self._codes.update(zip(texts, codes.to_list(), strict=True))


@dataclass(frozen=True)
class EntityEvents:
    """One topic's events, sorted by entity and time, and the applications that ask about them."""

    # The row of `cells` that holds each column.
    rows: Mapping[Column, int]
    times: Ints
    cells: Ints
    dictionary: Dictionary
    # See `kernels.windows.evaluate`. Applications that lack the entity ask nothing.
    queries: Ints
    own_rows: Ints
    # For each query, the row of its application.
    askers: Ints
    application_count: int

    def evaluate(self, features: Sequence[Velocity]) -> Ints:
        """A cell for each feature and application. Several features share out the work among threads."""
        program = build_program(features, self.rows, self.dictionary.code)
        found = np.full((len(features), self.application_count), MISSING)
        nothing_sealed = np.zeros(len(features) * moments.WIDTH)

        def run(batch: tuple[int, int]) -> None:
            part = slice(*batch)
            cells = evaluate(program, self.times, self.cells, self.queries[part], self.own_rows, nothing_sealed)
            found[:, self.askers[part]] = cells

        alone = len(features) == 1
        batch_of = self.queries[:, START] // (_LONE_BATCH_EVENTS if alone else _BATCH_EVENTS)
        batches = pairwise([*np.flatnonzero(np.diff(batch_of, prepend=-1)).tolist(), len(self.queries)])
        list(map(run, batches)) if alone else in_threads(run, batches)
        return found

    def matching(self, field: str, choices: Sequence[Scalar]) -> Self:
        """Just the events whose field has one of these values."""
        accepted = [cell_of(value, self.dictionary.code) for value in matching_values(field, choices)]
        wanted = np.isin(self.cells[self.rows[compared_column(field)]], accepted)
        kept, kept_own = np.flatnonzero(wanted), np.flatnonzero(wanted[self.own_rows])
        queries = self.queries.copy()
        queries[:, [START, STOP]] = kept.searchsorted(queries[:, [START, STOP]])
        queries[:, [OWN_START, OWN_STOP]] = kept_own.searchsorted(queries[:, [OWN_START, OWN_STOP]])
        own_rows = kept.searchsorted(self.own_rows[kept_own])
        cells = self.cells.take(kept, axis=1)
        return replace(self, times=self.times[kept], cells=cells, queries=queries, own_rows=own_rows)


def load_events(
    history: History,
    applications: pl.DataFrame,
    topic: str,
    by: str,
    columns: Sequence[Column],
    picked: Iterable[Column],
) -> EntityEvents:
    """`applications` has `VERSION_KEY` and `time`. `picked` are the columns that `first` or `last` will read."""
    asked, entities = _entities_asked_about(history, applications, by)
    entity_count = len(entities.categories)
    places = _entities_of_events(history, topic, by, entities)
    sources, offsets = group_by_entity(places, entity_count)
    dictionary, events = Dictionary(), scan_fields(history, topic, [column.field for column in columns])
    table, rows = _arranged(events, topic, columns, dictionary, places, len(sources))
    times, cells = table[0], table[1:]

    def sort(ids: Ids | None) -> None:
        starts = range(0, entity_count, _BATCH_ENTITIES)
        in_threads(lambda at: sort_events(table, sources, offsets[at : at + _BATCH_ENTITIES + 1], ids), starts)

    sort(None)
    # Ids are most of a history's bytes, so they are read only if the order of equal times can matter.
    if any(has_ties(times, cells[rows[column]], offsets) for column in picked):
        sort(_ids(events.select("event_id").collect().to_series(), sources[:-1]))

    times_ms = applications["time"].to_numpy()
    askers = np.lexsort((times_ms, asked))[: np.count_nonzero(asked < entity_count)]
    starts, stops = offsets[asked[askers]], offsets[asked[askers] + 1]
    own = _own_events(events, topic, applications.select(*VERSION_KEY, "time")[askers], sources[:-1])
    own = own.filter(pl.col("place").is_between(starts[own["query"]], stops[own["query"]], closed="left"))
    runs = own["query"].to_numpy().searchsorted(np.arange(len(askers) + 1))
    queries = np.column_stack([starts, stops, times_ms[askers], runs[:-1], runs[1:]])
    own_rows = own["place"].to_numpy(writable=True)
    return EntityEvents(rows, times, cells, dictionary, queries, own_rows, askers, len(applications))


def _entities_asked_about(history: History, applications: pl.DataFrame, by: str) -> tuple[Rows, pl.Enum]:
    """The number of each application's entity, and the entities in the order of their numbers."""
    if by == APPLICANT:
        keys = applications[APPLICANT]
    else:
        versions = scan_fields(history, APPLICATIONS, [by])
        named = applications.lazy().select(VERSION_KEY).join(versions, VERSION_KEY, "left", maintain_order="left")
        keys = _keys_of(named, APPLICATIONS, by)
    # Numbered as they come, neighbouring entities have their events near each other in the files.
    entities = pl.Enum(keys.drop_nulls().unique(maintain_order=True))
    return keys.to_frame("key").select(_number(pl.col("key"), entities)).to_series().to_numpy(), entities


def _entities_of_events(history: History, topic: str, by: str, entities: pl.Enum) -> Rows:
    """The number of each event's entity. An event that counts for none of them gets the number after the last."""
    events = scan_fields(history, topic, [by])
    if by == APPLICANT:
        numbers = events.select(entity=_number(pl.col(APPLICANT), entities)).collect()
    else:
        numbers = _keys_of(events, topic, by).to_frame("key").select(entity=_number(pl.col("key"), entities))
    if topic == ACTIVITY and by != APPLICANT:
        # The entity has counted a moved action already, as the visitor's.
        is_moved = events.select(pl.col("event_id").str.starts_with(MOVED)).collect().to_series()
        numbers = numbers.select(pl.when(is_moved).then(len(entities.categories)).otherwise("entity"))
    if topic == APPLICATIONS:
        # An application counts once for each entity: by the first of its versions that names it.
        versions, revision = numbers.hstack(events.select(VERSION_KEY).collect()), pl.col("revision")
        if (versions["revision"] > 1).any():
            is_first = revision == revision.min().over(APPLICANT, APPLICATION, "entity")
            numbers = versions.select(pl.when(is_first).then("entity").otherwise(len(entities.categories)))
    return numbers.to_series().cast(pl.UInt32).to_numpy(writable=True)


def _keys_of(events: pl.LazyFrame, topic: str, by: str) -> pl.Series:
    columns = field_columns(topic, by, events.collect_schema()).values()
    return entity_keys(sent_values(events.select("time", *columns).collect(), topic, by))


def _number(key: pl.Expr, entities: pl.Enum) -> pl.Expr:
    return key.cast(entities, strict=False).to_physical().cast(pl.UInt32).fill_null(len(entities.categories))


def _own_events(events: pl.LazyFrame, topic: str, askers: pl.DataFrame, sources: Rows) -> pl.DataFrame:
    """Pairs each `query` with the `place` of every earlier event of its own application, in order.

    Those are its earlier versions, and outcomes that seem to precede it, as one that is dated only by day does.
    """
    asking = askers.with_row_index("query")
    if topic == APPLICATIONS:
        asking = asking.filter(pl.col("revision") > 1)
    if topic == ACTIVITY or asking.is_empty():
        return pl.DataFrame(schema={"query": pl.UInt32, "place": pl.Int64})
    places = pl.LazyFrame({"source": sources}).with_row_index("place")
    return (
        events.select(APPLICANT, APPLICATION, happened="time")
        .with_row_index("source")
        .join(asking.lazy(), on=[APPLICANT, APPLICATION])
        .filter(pl.col("happened") < pl.col("time"))
        .join(places, on="source")
        .select("query", pl.col("place").cast(pl.Int64))
        .sort("query", "place")
        .collect()
    )


def _arranged(
    events: pl.LazyFrame, topic: str, columns: Sequence[Column], dictionary: Dictionary, places: Rows, width: int
) -> tuple[Ints, dict[Column, int]]:
    """A row of times and then the rows of cells, with each event in its place; and which row each column is."""
    schema = events.collect_schema()
    sent = {column.field: field_columns(topic, column.field, schema) for column in columns}
    # Readings differ only on texts, so a field that has none needs just one row.
    held_in = {column: column if "text" in sent[column.field] else Column(column.field, EXACT) for column in columns}
    held = list(dict.fromkeys(held_in.values()))
    cells = [dictionary.cells(sent[column.field]).alias(str(row)) for row, column in enumerate(held)]
    table = np.empty((len(held) + 1, width), np.int64)
    for batch in events.select("time", *cells).collect_batches():
        for target, values in zip(table, batch, strict=True):
            scatter(_read_only(values.to_numpy()), places, target)
        places = places[len(batch) :]
    # The last place is the spare one, which holds no event.
    for column, row in zip(held, table[1:, :-1], strict=True):
        if column.reading != EXACT:
            dictionary.read_texts(row, column)
    return table, {column: held.index(holder) for column, holder in held_in.items()}


def _read_only(array: Ints) -> Ints:
    """Numba would compile a kernel a second time for arrays that differ in this."""
    array.flags.writeable = False
    return array


def _ids(event_ids: pl.Series, rows: Rows) -> Ids:
    # In pieces, since one text in Polars holds at most 4 GiB.
    pieces = (event_ids.slice(start, 2**20) for start in range(0, len(event_ids), 2**20))
    data = b"".join(piece.str.join("").cast(pl.Binary).item() for piece in pieces)
    bounds = np.concatenate([[0], event_ids.str.len_bytes().fill_null(0).to_numpy()]).cumsum(dtype=np.int64)
    return Ids(np.frombuffer(data, np.uint8), bounds[rows], bounds[1:][rows])
