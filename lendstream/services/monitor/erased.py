"""What the figures keep of erased people, and the anonymous rows that stand in for them.

The rejected may ask for erasure more often than borrowers do, so figures of the others alone would be biased. No id
and no time of day is kept. Outcomes are kept as totals by day, with each figure's apart. Values that describe a person
are kept with no date, each column apart, and mixed with other people's.
"""

from collections.abc import Iterator, Mapping
from itertools import islice

import msgspec
import numpy as np
import polars as pl
from numpy.typing import NDArray

from lendstream.services.monitor.database import EVERYONE, MonitorStore, person_of
from lendstream.times import DAY_MS

# A pool starts with this many values of people who are not erased, so that the first who is does not stand out.
DECOYS = 9
# SQLite limits the depth of a condition.
_ERASURES_AT_ONCE = 500


class Erasure:
    """Some people who are about to be erased, each with their cut-off. `rows` is the SQL condition for what will go."""

    def __init__(self, until_ms: Mapping[int, int]) -> None:
        self.until_ms = until_ms
        self.rows = f"({' OR '.join(f'person = {who} AND time <= {until}' for who, until in until_ms.items())})"


def erasures_with_rows(store: MonitorStore, requests: Mapping[str, int]) -> Iterator[Erasure]:
    """`requests` gives each applicant's cut-off."""
    people = ((person_of(applicant_id), until_ms) for applicant_id, until_ms in requests.items())
    known = (each for each in people if store.value("SELECT 1 FROM people WHERE person = ?", each[0]))
    while some := dict(islice(known, _ERASURES_AT_ONCE)):
        yield Erasure(some)


def add_totals(store: MonitorStore, figure: str, rows: pl.DataFrame, *, sampled: bool = False) -> None:
    """Counts the rows by the day of their `time` and by their other columns.

    They were chosen by `store.fair` or, if `sampled`, by `store.sampled`.
    """
    days = rows.select(pl.col("time") // DAY_MS * DAY_MS, count=1 / _share_kept(store, sampled))
    keys = (msgspec.json.encode(row[1:]).decode() for row in rows.select("time", pl.exclude("time")).iter_rows())
    store.database.executemany(
        "INSERT INTO erased_totals VALUES (?, ?, ?, ?) ON CONFLICT DO UPDATE SET count = count + excluded.count",
        ((figure, day_ms, key, count) for (day_ms, count), key in zip(days.iter_rows(), keys, strict=True)),
    )


def stand_ins(
    store: MonitorStore, figure: str, columns: Mapping[str, type], others: pl.Series, *, sampled: bool = False
) -> pl.DataFrame:
    """The rows that `add_totals` counted, or as many as the store would still hold, in order of `time`.

    Each day's are spread evenly among the times of the `others`, since a clump would pass for a change.
    """
    totals = store.table(
        {"day_ms": int, "key": str, "count": float},
        "erased_totals WHERE figure = ? AND day_ms > ? ORDER BY key, day_ms",
        figure,
        store.kept_from_ms - DAY_MS,
    ).with_columns(time="day_ms")
    # Rounding the running total loses no fractions.
    total = (pl.col("count") * _share_kept(store, sampled)).cum_sum().round().cast(pl.Int64)
    counts = totals.select(total.diff().fill_null(total)).to_series()
    keys = msgspec.json.decode(f"[{','.join(totals['key'])}]")
    rows = pl.DataFrame(keys, dict(columns), orient="row").with_columns(day_ms=totals["day_ms"])
    mixed = np.random.default_rng(0).permutation(np.repeat(np.arange(len(rows)), counts))
    rows = rows[mixed].sort("day_ms", maintain_order=True)
    days_ms, times_ms = rows["day_ms"].to_numpy(), np.sort(others.to_numpy())
    evenly = rows.select((pl.int_range(pl.len()).over("day_ms") + 0.5) / pl.len().over("day_ms")).to_series().to_numpy()
    spread = days_ms + (np.minimum(DAY_MS, store.facts.clock_ms - days_ms) * evenly).astype(int)
    first, stop = np.searchsorted(times_ms, [days_ms, days_ms + DAY_MS])
    among = stop > first
    spread[among] = times_ms[(first + (stop - first) * evenly).astype(int)[among]]
    return rows.select(pl.Series("time", spread, pl.Int64), *columns).filter(pl.col("time") >= store.kept_from_ms)


def _share_kept(store: MonitorStore, sampled: bool) -> pl.Expr:
    """The share of the rows of that `time` that are in the store."""
    is_whole = (pl.col("time") > store.facts.whole_after_ms) & (not sampled)
    return pl.when(is_whole).then(1.0).otherwise(store.facts.sample_limit / EVERYONE)


def add_to_pool(
    store: MonitorStore, figure: str, values: NDArray[np.float32], others: NDArray[np.float32], most: int
) -> None:
    """Adds rows of values, which displace earlier ones beyond `most`. `others` are rows of people who stay."""
    dice = np.random.default_rng()
    pool = _pool(store, figure, values.shape[1])
    if not len(pool) and len(others):
        pool = np.take_along_axis(others, dice.integers(len(others), size=(DECOYS, others.shape[1])), axis=0)
    pool = np.concatenate([dice.permuted(pool, axis=0)[: DECOYS + max(0, most - len(values))], values])
    if len(pool) > DECOYS:
        # Sorting each column parts one person's values.
        store.database.execute("REPLACE INTO erased_pools VALUES (?, ?)", [figure, np.sort(pool, axis=0).tobytes()])


def draw_from_pool(store: MonitorStore, figure: str, count: int, width: int) -> NDArray[np.float32]:
    """That many rows, whose columns are distributed as the pool's. None if it is empty."""
    if not len(pool := _pool(store, figure, width)):
        return pool
    evenly = ((np.arange(count) + 0.5) * len(pool) / max(1, count)).astype(int)
    return pool.take(np.random.default_rng(0).permutation(evenly), axis=0)


def _pool(store: MonitorStore, figure: str, width: int) -> NDArray[np.float32]:
    stored = store.value("SELECT pool FROM erased_pools WHERE figure = ?", figure)
    return np.frombuffer(stored, np.float32).reshape(-1, width) if stored else np.empty((0, width), np.float32)


def drop_expired_totals(store: MonitorStore) -> None:
    store.database.execute("DELETE FROM erased_totals WHERE day_ms <= ?", [store.kept_from_ms - DAY_MS])
    store.database.execute(
        "DELETE FROM erased_pools WHERE NOT EXISTS (SELECT 1 FROM erased_totals WHERE figure = erased_pools.figure)"
    )
