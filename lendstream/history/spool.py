"""Temporary files, which let a history be larger than memory."""

import tempfile
import uuid
from collections.abc import Iterator, Mapping
from functools import cache
from pathlib import Path

import polars as pl

BATCH_ROWS = 200_000
SECTION_ROWS = 500_000
# Bounds the memory of an import.
BUCKET_CELLS = 4_000_000


@cache
def _folder() -> tempfile.TemporaryDirectory[str]:
    # Removed at exit and no sooner, since a lazy frame may outlive the history that it came from.
    return tempfile.TemporaryDirectory(prefix="lendstream-")


def spool(table: pl.DataFrame | pl.LazyFrame) -> pl.LazyFrame:
    """Computes the table once, and keeps it on disk."""
    path = Path(_folder().name, f"{uuid.uuid4().hex}.parquet")
    table.lazy().sink_parquet(path, compression="lz4", row_group_size=BATCH_ROWS // 4, statistics=False)
    return scan_parquet(path)


def scan_parquet(*paths: Path) -> pl.LazyFrame:
    return pl.scan_parquet(list(paths), glob=False, hive_partitioning=False)


def height(table: pl.LazyFrame) -> int:
    return int(table.select(pl.len()).collect().item())


def in_batches(table: pl.LazyFrame, rows: int = BATCH_ROWS // 4) -> Iterator[pl.DataFrame]:
    return iter(table.collect_batches(chunk_size=rows))


def in_sections(scan: pl.LazyFrame, row_count: int) -> Iterator[pl.LazyFrame]:
    """Consecutive slices of an unfiltered scan. Given a whole file, Polars reads far ahead and holds it all."""
    return (scan.slice(start, SECTION_ROWS) for start in range(0, row_count, SECTION_ROWS))


def hash_buckets(tables: Mapping[str, pl.LazyFrame], key: str) -> Iterator[dict[str, pl.DataFrame]]:
    """Splits tables into buckets that fit in memory, so that joins and sorts on the key can run on one at a time."""
    widths = {name: len(table.collect_schema()) for name, table in tables.items()}
    count = sum(height(table) * widths[name] for name, table in tables.items()) // BUCKET_CELLS + 1
    if count == 1:
        yield {name: table.collect() for name, table in tables.items()}
        return
    pieces = [{name: [table.clear()] for name, table in tables.items()} for _ in range(count)]
    for name, table in tables.items():
        for batch in in_batches(table, BUCKET_CELLS // widths[name]):
            parted = batch.with_columns(bucket=pl.col(key).hash() % count)
            for (bucket,), piece in parted.partition_by("bucket", as_dict=True, include_key=False).items():
                pieces[bucket][name].append(spool(piece))
    for bucket in pieces:
        yield {name: pl.concat(parts).collect() for name, parts in bucket.items()}
