"""Reads the files of an input topic. Plainly typed Parquet is used as it is; the rest is decoded once, to disk."""

from bisect import bisect_left
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice
from operator import itemgetter
from pathlib import Path

import polars as pl

from lendstream.events import INPUT_SCHEMAS
from lendstream.history.census import FINGERPRINT, NO_PROBLEMS, Census
from lendstream.history.decoded import decode_messages
from lendstream.history.folder import epoch_ms, numbered_lines, parquet_groups, reading
from lendstream.history.messages import finite, message_json
from lendstream.history.spool import BATCH_ROWS, in_batches, scan_parquet, spool
from lendstream.history.typed import doubtful, event_columns, plainly_typed


@dataclass(frozen=True)
class Part:
    """A range of a topic's rows, valid or not."""

    first_row: int
    last_row: int
    source: pl.LazyFrame
    columns: list[pl.Expr]
    message: pl.Expr

    @property
    def events(self) -> pl.LazyFrame:
        return self.source.select("row", *self.columns)


class PartReader:
    """Reads a topic's files. `row` counts from 1, and runs on from one file to the next."""

    def __init__(self, topic: str) -> None:
        self._topic = topic
        self._row_count = 0
        # Each file, after the number of rows before it.
        self._files: list[tuple[int, Path]] = []

    def read(self, paths: list[Path], census: Census) -> Iterator[Part]:
        for group in parquet_groups(paths):
            with reading(*group):
                yield from self._read_parquet(group, census)
        lines = self._lines([path for path in paths if path.suffix == ".jsonl"])
        while batch := dict(islice(lines, BATCH_ROWS)):
            yield self._decode(list(batch), list(batch.values()), census)

    def locate(self, row: int) -> str:
        rows_before, path = self._files[bisect_left(self._files, row, key=itemgetter(0)) - 1]
        return f"{path} row {row - rows_before:,}"

    def _lines(self, paths: list[Path]) -> Iterator[tuple[int, bytes]]:
        for path in paths:
            self._files.append((rows_before := self._row_count, path))
            for number, line in numbered_lines(path):
                self._row_count = rows_before + number
                yield self._row_count, line

    def _read_parquet(self, row_counts: dict[Path, int], census: Census) -> Iterator[Part]:
        topic, first_row = self._topic, self._row_count + 1
        for path, count in row_counts.items():
            self._files.append((self._row_count, path))
            self._row_count += count
        source = _scan(topic, list(row_counts), first_row)
        schema = source.collect_schema()
        message = message_json(topic, schema).alias("message")
        if not plainly_typed(topic, schema):
            for table in in_batches(source.select("row", message), BATCH_ROWS):
                yield self._decode(table["row"].to_list(), table["message"].to_list(), census)
            return
        for table in in_batches(source.with_columns(FINGERPRINT, doubtful=doubtful(topic, schema)), BATCH_ROWS // 2):
            refused = NO_PROBLEMS
            if table["doubtful"].any():
                suspects = table.filter("doubtful").select("row", message)
                refused = _refused(decode_messages(topic, suspects["row"].to_list(), suspects["message"].to_list()))
            census.add(table, refused)
        yield Part(first_row, self._row_count, source, event_columns(topic, schema), message)

    def _decode(self, rows: list[int], messages: list[bytes], census: Census) -> Part:
        table = decode_messages(self._topic, rows, messages)
        census.add(table.with_columns(FINGERPRINT), _refused(table))
        return Part(rows[0], rows[-1], spool(table), [pl.exclude("row", "message", "problem")], pl.col("message"))


def _refused(decoded: pl.DataFrame) -> pl.DataFrame:
    return decoded.select("row", "problem").drop_nulls()


def _scan(topic: str, paths: list[Path], first_row: int) -> pl.LazyFrame:
    file = scan_parquet(*paths)
    schema = file.collect_schema()
    fields = {name: pl.col(name) for name in INPUT_SCHEMAS[topic].model_fields if schema.get(name, pl.Null) != pl.Null}
    if "time" in fields:
        fields["time"] = epoch_ms(paths[0], "time", schema["time"])
    if "period" in fields and schema["period"].is_float():
        # pandas turns whole numbers with gaps into floats. A fraction becomes 0, which is refused.
        period = finite(pl.col("period"))
        fields["period"] = (period.clip(0, 2**31) * (period % 1 == 0)).cast(pl.Int64)
    if "row" in schema:
        file = file.drop("row")
    return file.with_row_index("row").select(pl.col("row").cast(pl.Int64) + first_row, **fields)
