"""Reads the files of an input topic. Plainly typed Parquet is used as it is; the rest is decoded once, to disk."""

from bisect import bisect_left
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import islice
from operator import attrgetter, itemgetter
from pathlib import Path
from typing import Any

import polars as pl

from lendstream.events import topics
from lendstream.events.decoding import EpochSecondsError, Event, InvalidEventError, event_decoder
from lendstream.events.inputs import EPOCH_SECONDS
from lendstream.events.values import fold
from lendstream.history import parquet
from lendstream.history.columns import EVENT_COLUMNS, KIND_TYPES, AttributeKey, Kind, attribute_column, worth_a_column
from lendstream.history.folder import numbered_lines, parquet_groups, reading
from lendstream.history.row_json import message_json
from lendstream.history.scan_stats import ID_HASH, NO_PROBLEMS, ScanStats
from lendstream.history.spool import BATCH_ROWS, in_batches, in_sections, spool

_KINDS: dict[type, Kind] = {int: "number", float: "number", str: "text", bool: "flag"}
_NO_EVENT = Event(time=0, event_id="", applicant_id="")
IN_SECONDS_RANGE = pl.col("time").is_between(EPOCH_SECONDS[0], EPOCH_SECONDS[-1])


@dataclass(frozen=True)
class Part:
    """A range of a topic's rows, valid or not. The expressions are over `source`."""

    first_row: int
    last_row: int
    source: pl.LazyFrame
    # The topic's own fields.
    columns: list[pl.Expr]
    # The attributes that have a column of their own.
    dense: Mapping[AttributeKey, pl.Expr]
    # The others. Those of one kind share a map column, `sparse_KIND`, so that they take no room in rows without them.
    sparse: Sequence[AttributeKey]
    message: pl.Expr

    @property
    def events(self) -> pl.LazyFrame:
        return self.source.select("row", *self.columns)

    def attribute_columns(self, names: Mapping[str, list[str]]) -> Iterator[pl.Expr]:
        """The columns of some attributes. `names` has, for each folded name, the names to give its columns."""
        found: dict[str, list[AttributeKey]] = defaultdict(list)
        for key in (*self.dense, *self.sparse):
            if fold(key.name) in names:
                found[fold(key.name)].append(key)
        for folded, keys in found.items():
            for name in names[folded]:
                yield from self._merge_spellings(name, keys)

    def count_attributes(self, keep: pl.Expr) -> Counter[AttributeKey]:
        """How many of the rows that meet the condition have each attribute."""
        rows = self.source.filter(keep)
        counts: Counter[AttributeKey] = Counter()
        if self.dense:
            found = rows.select(value.count().alias(str(at)) for at, value in enumerate(self.dense.values()))
            counts.update(dict(zip(self.dense, found.collect().row(0), strict=True)))
        for kind in {key.kind for key in self.sparse}:
            names = rows.select(name=pl.col(f"sparse_{kind}").map.keys()).explode("name").drop_nulls()
            for name, count in names.group_by("name").len().collect().iter_rows():
                counts[AttributeKey(kind, name)] = count
        return +counts

    def _merge_spellings(self, name: str, keys: list[AttributeKey]) -> Iterator[pl.Expr]:
        """Where a row has several spellings of the name, the exact one wins, as in `values.lookup`."""
        ranked = sorted(keys, key=lambda key: key.name != name)
        values = {key: self.dense.get(key, pl.col(f"sparse_{key.kind}").map.get(key.name)) for key in ranked}
        by_kind: dict[Kind, list[pl.Expr]] = defaultdict(list)
        for key, value in values.items():
            by_kind[key.kind].append(value)
        winner = None
        if len(by_kind) > 1 and len({key.name for key in keys}) > 1:
            winner = pl.coalesce(pl.when(value.is_not_null()).then(pl.lit(key.kind)) for key, value in values.items())
        for kind, options in by_kind.items():
            value = pl.coalesce(options) if len(options) > 1 else options[0]
            yield (value if winner is None else pl.when(winner == kind).then(value)).alias(attribute_column(kind, name))


class PartReader:
    """Reads a topic's files. `row` counts from 1, and runs on from one file to the next."""

    def __init__(self, topic: str) -> None:
        self._topic = topic
        self._row_count = 0
        # Each file, after the number of rows before it.
        self._files: list[tuple[int, Path]] = []
        # Where in Kafka the recorded rows were.
        self.kafka_places: list[pl.LazyFrame] = []

    def read(self, paths: list[Path], stats: ScanStats) -> Iterator[Part]:
        # The order of rows settles which version of an application stands.
        for group in parquet_groups(paths, in_order=self._topic == topics.APPLICATIONS):
            with reading(*group):
                yield from self._read_parquet(group, stats)
        lines = self._lines([path for path in paths if path.suffix == ".jsonl"])
        while batch := dict(islice(lines, BATCH_ROWS)):
            yield self._decode(list(batch), list(batch.values()), stats, known_unit=False)

    def locate(self, row: int) -> str:
        rows_before, path = self._files[bisect_left(self._files, row, key=itemgetter(0)) - 1]
        return f"{path} row {row - rows_before:,}"

    def _lines(self, paths: list[Path]) -> Iterator[tuple[int, bytes]]:
        for path in paths:
            self._files.append((rows_before := self._row_count, path))
            for number, line in numbered_lines(path):
                self._row_count = rows_before + number
                yield self._row_count, line

    def _read_parquet(self, row_counts: dict[Path, int], stats: ScanStats) -> Iterator[Part]:
        topic, first_row, paths = self._topic, self._row_count + 1, list(row_counts)
        for path, count in row_counts.items():
            self._files.append((self._row_count, path))
            self._row_count += count
        source, known_unit = parquet.scan_events(topic, paths, first_row), parquet.has_known_unit(paths[0])
        if (places := parquet.scan_kafka_places(paths, first_row)) is not None:
            self.kafka_places.append(places)
        schema = source.collect_schema()
        message = message_json(topic, schema).alias("message")
        sections = in_sections(source, sum(row_counts.values()))
        if not parquet.plainly_typed(topic, schema):
            for table in (table for each in sections for table in in_batches(each.select("row", message), BATCH_ROWS)):
                yield self._decode(table["row"].to_list(), table["message"].to_list(), stats, known_unit=known_unit)
            return
        doubtful, maybe_seconds = parquet.doubtful(topic, schema), IN_SECONDS_RANGE & (not known_unit)
        for section in sections:
            table = section.select("row", "time", ID_HASH, doubtful=doubtful, maybe_seconds=maybe_seconds).collect()
            refused = NO_PROBLEMS
            if table["doubtful"].any():
                suspects = section.filter(doubtful).select("row", message).collect()
                refused = _refused(_decode_all(topic, suspects["row"].to_list(), suspects["message"].to_list()).table)
            stats.add(table, refused)
        columns = parquet.event_columns(topic, schema)
        yield Part(first_row, self._row_count, source, columns, parquet.attribute_values(schema), (), message)

    def _decode(self, rows: list[int], messages: list[bytes], stats: ScanStats, *, known_unit: bool) -> Part:
        decoded = _decode_all(self._topic, rows, messages)
        table = decoded.table.with_columns(ID_HASH, pl.col("maybe_seconds") & (not known_unit))
        stats.add(table, _refused(table))
        cells = _cells_by_attribute(decoded.events)
        common = worth_a_column({key: len(values) for key, values in cells.items()}, len(rows))
        columns = [
            _spread(cells.pop(key), KIND_TYPES[key.kind], len(rows)).alias(attribute_column(*key)) for key in common
        ]
        source = spool(
            table.select("row", "message", *EVENT_COLUMNS[self._topic]).hstack(columns + _maps(cells, len(rows)))
        )
        dense = {key: pl.col(attribute_column(*key)) for key in common}
        own = list(map(pl.col, EVENT_COLUMNS[self._topic]))
        return Part(rows[0], rows[-1], source, own, dense, list(cells), pl.col("message"))


@dataclass(frozen=True)
class _Decoded:
    events: list[Event]
    # A row for each message. The event's own fields mean nothing where `problem` says why it is invalid.
    table: pl.DataFrame


def _decode_all(topic: str, rows: Sequence[int], messages: Sequence[bytes]) -> _Decoded:
    """Runs the messages through the engine's own decoder. Times that look like seconds are marked, to judge later."""
    decode = event_decoder(topic)
    events: list[Event] = []
    problems: dict[int, str] = {}
    maybe_seconds: dict[int, bool] = {}
    for message in messages:
        try:
            events.append(decode(message))
        except EpochSecondsError as error:
            maybe_seconds[len(events)] = True
            events.append(error.event)
        except InvalidEventError as error:
            problems[len(events)] = str(error)
            events.append(_NO_EVENT)
    columns = [
        pl.Series("row", rows, pl.Int64),
        pl.Series("message", messages, pl.Binary),
        _spread(problems, pl.String(), len(rows)).alias("problem"),
        _spread(maybe_seconds, pl.Boolean(), len(rows)).fill_null(False).alias("maybe_seconds"),
        *(pl.Series(name, list(map(attrgetter(name), events)), dtype) for name, dtype in EVENT_COLUMNS[topic].items()),
    ]
    return _Decoded(events, pl.DataFrame(columns))


def _refused(decoded: pl.DataFrame) -> pl.DataFrame:
    return decoded.select("row", "problem").drop_nulls()


def _cells_by_attribute(events: list[Event]) -> dict[AttributeKey, dict[int, Any]]:
    """Each attribute's values, by the index of their event."""
    cells: dict[Kind, dict[str, dict[int, Any]]] = {kind: defaultdict(dict) for kind in KIND_TYPES}
    by_type = {python_type: cells[kind] for python_type, kind in _KINDS.items()}
    for index, event in enumerate(events):
        if event.attributes:
            for name, value in event.attributes.items():
                if value is not None:
                    by_type[value.__class__][name][index] = value
    return {AttributeKey(kind, name): values for kind, by_name in cells.items() for name, values in by_name.items()}


def _maps(cells: dict[AttributeKey, dict[int, Any]], length: int) -> list[pl.Series]:
    maps: dict[Kind, dict[int, dict[str, Any]]] = defaultdict(lambda: defaultdict(dict))
    for (kind, name), values in cells.items():
        for index, value in values.items():
            maps[kind][index][name] = float(value) if kind == "number" else value
    return [
        _spread(values, pl.Map(pl.String, KIND_TYPES[kind]), length).alias(f"sparse_{kind}")
        for kind, values in maps.items()
    ]


def _spread(values: dict[int, Any], dtype: pl.DataType, length: int) -> pl.Series:
    """A column with these values at their indexes, and null elsewhere."""
    places = pl.repeat(None, length, dtype=pl.UInt32, eager=True)
    places = places.scatter(
        pl.Series(list(values), dtype=pl.UInt32), pl.int_range(len(values), dtype=pl.UInt32, eager=True)
    )
    return pl.Series(list(values.values()), dtype=dtype).gather(places)
