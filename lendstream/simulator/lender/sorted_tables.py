"""Tables that grow on disk, so that memory does not grow with the number of applicants."""

from collections import defaultdict
from itertools import pairwise
from pathlib import Path

import polars as pl

from lendstream.times import NEVER

_ROW_GROUP = 8192
_ROWS_SORTED_AT_ONCE = 1_000_000


class SortedTables:
    """Takes rows of named tables a chunk at a time, and gives each table back in time order."""

    def __init__(self, folder: Path) -> None:
        folder.mkdir()
        self._folder = folder
        self._files: dict[str, list[Path]] = defaultdict(list)
        self._sampled_times: dict[str, list[int]] = defaultdict(list)

    def add(self, tables: dict[str, pl.DataFrame]) -> None:
        for name, table in tables.items():
            rows = table.sort("time", maintain_order=True)
            self._files[name].append(self._write(rows, f"{name}-{len(self._files[name])}"))
            self._sampled_times[name] += rows["time"].sample(len(rows) // 1000, seed=0).to_list()

    def in_time_order(self) -> dict[str, pl.LazyFrame]:
        return {name: pl.scan_parquet(self._merged(name), glob=False) for name in self._files}

    def _merged(self, name: str) -> list[Path]:
        """The sorted parts, cut anew into consecutive spans of time."""
        files, step = self._files[name], _ROWS_SORTED_AT_ONCE // 1000
        if len(files) == 1:
            return files
        rows, edges = pl.scan_parquet(files, glob=False), sorted(self._sampled_times[name])[step::step]
        spans = (rows.filter(pl.col("time").is_between(*span, "left")) for span in pairwise([-NEVER, *edges, NEVER]))
        return [
            self._write(span.sort("time", maintain_order=True).collect(), f"{name}-span-{number}")
            for number, span in enumerate(spans)
        ]

    def _write(self, rows: pl.DataFrame, name: str) -> Path:
        path = self._folder / f"{name}.parquet"
        rows.write_parquet(path, compression="lz4", row_group_size=_ROW_GROUP)
        return path
