"""Puts more rows than fit in memory in time order: sorted runs on disk, then a merge."""

import tempfile
from collections.abc import Iterable, Iterator
from pathlib import Path

import polars as pl

RUN_ROWS = 400_000
_READ_ROWS = 10_000


def sort_by_time(batches: Iterable[pl.DataFrame]) -> Iterator[pl.DataFrame]:
    """The same rows in time order. Those of equal time keep no particular order."""
    with tempfile.TemporaryDirectory(prefix="lendstream-") as folder:
        runs: list[Iterator[pl.DataFrame]] = []
        gathered: list[pl.DataFrame] = []
        for batch in batches:
            gathered.append(batch)
            if sum(map(len, gathered)) >= RUN_ROWS:
                runs.append(_store_run(pl.concat(gathered).sort("time"), Path(folder, str(len(runs)))))
                gathered = []
        if gathered:
            runs.append(iter([pl.concat(gathered).sort("time")]))
        yield from merge_by_time(runs)


def _store_run(table: pl.DataFrame, stem: Path) -> Iterator[pl.DataFrame]:
    paths = []
    for index, piece in enumerate(table.iter_slices(_READ_ROWS)):
        paths.append(stem.with_suffix(f".{index}"))
        # Compressing would take longer than all the rest of the sort.
        piece.write_ipc_stream(paths[-1])
    return map(pl.read_ipc_stream, paths)


def merge_by_time(runs: Iterable[Iterator[pl.DataFrame]]) -> Iterator[pl.DataFrame]:
    """Merges runs that are each in time order. All rows of one time come in the same batch."""
    heads = {run: batch for run in (filter(len, run) for run in runs) if (batch := next(run, None)) is not None}
    unfinished = set(heads)
    while heads:
        # No run has anything earlier left to read.
        safe_ms = min((heads[run]["time"][-1] for run in unfinished), default=None)
        ready = []
        for run, head in list(heads.items()):
            count = len(head) if safe_ms is None else head["time"].search_sorted(safe_ms)
            ready.append(head[:count])
            heads[run] = head[count:]
            if run not in unfinished:
                if count == len(head):
                    del heads[run]
            elif len(heads[run]) < _READ_ROWS // 2 or head["time"][-1] == safe_ms:
                if (batch := next(run, None)) is None:
                    unfinished.remove(run)
                else:
                    heads[run] = pl.concat([heads[run], batch])
        if len(merged := pl.concat(ready)):
            yield merged.sort("time")
