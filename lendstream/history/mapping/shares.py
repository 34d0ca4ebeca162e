"""Splits tables by a key into shares that fit in memory, so that joins and sorts can run on one at a time."""

from collections.abc import Iterator, Mapping

import polars as pl

from lendstream.history.spool import height, in_batches, spool

# Bounds the memory of an import.
SHARE_CELLS = 4_000_000


def shares(tables: Mapping[str, pl.LazyFrame], key: str) -> Iterator[dict[str, pl.DataFrame]]:
    """All rows with the same key are in the same share."""
    widths = {name: len(table.collect_schema()) for name, table in tables.items()}
    count = sum(height(table) * widths[name] for name, table in tables.items()) // SHARE_CELLS + 1
    if count == 1:
        yield {name: table.collect() for name, table in tables.items()}
        return
    pieces = [{name: [table.clear()] for name, table in tables.items()} for _ in range(count)]
    for name, table in tables.items():
        for batch in in_batches(table, SHARE_CELLS // widths[name]):
            parted = batch.with_columns(share=pl.col(key).hash() % count)
            for (share,), piece in parted.partition_by("share", as_dict=True, include_key=False).items():
                pieces[share][name].append(spool(piece))
    for share in pieces:
        yield {name: pl.concat(parts).collect() for name, parts in share.items()}
