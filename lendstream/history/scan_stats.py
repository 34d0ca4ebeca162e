"""What is noted of a history's rows as they are read, so that opening it reads each file once."""

from collections.abc import Collection, Mapping

import numpy as np
import polars as pl

from lendstream.events import topics
from lendstream.events.decoding import InvalidEventError, check_time
from lendstream.events.inputs import EPOCH_SECONDS, MAX_AHEAD_MS, wrong_unit
from lendstream.times import DAY_MS, MINUTE_MS, SECOND_MS, now_ms

_APPLICANT, _EVENT = (pl.col(name).cast(pl.String) for name in ("applicant_id", "event_id"))
# Equal for an event and its repeats, and for hardly any others.
ID_HASH = (_APPLICANT.hash(1) ^ _EVENT.hash(2)).alias("id_hash")
NO_PROBLEMS = pl.DataFrame(schema={"row": pl.Int64, "problem": pl.String})
# Times before March 1973 occur only in data that counts from an arbitrary zero.
EARLY_UNTIL_MS = 10**11
# Midnight falls on a quarter of an hour in every time zone.
_QUARTER_MS = 15 * MINUTE_MS


def without_rows(table: pl.LazyFrame, rows: pl.Series) -> pl.LazyFrame:
    return table.filter(~pl.col("row").is_in(rows.implode())) if len(rows) else table


def surely_early(time_ms: pl.Expr) -> pl.Expr:
    """Whether a time is in the early 1970s and cannot be epoch seconds, as it would then be too early or too late."""
    ten_years_on = (now_ms() + 3650 * DAY_MS) // SECOND_MS
    return time_ms.is_between(1, EARLY_UNTIL_MS) & ~time_ms.is_between(EPOCH_SECONDS.start, ten_years_on)


def counts_from_zero(early_count: int, seconds_count: int) -> bool:
    """Whether there are enough `surely_early` times to show that those which look like seconds are early too."""
    return early_count * 100 >= seconds_count


class ScanStats:
    """The invalid rows of one topic in one folder, and the times and ids of the valid ones."""

    def __init__(self) -> None:
        # The invalid rows, each with its `problem`.
        self.problems = [NO_PROBLEMS]
        self.row_count = 0
        # The earliest and latest time of each batch.
        self.extremes_ms: list[int] = []
        self.id_hashes: list[pl.Series] = []
        # For each quarter of an hour of the UTC day, the rows that fall exactly on it.
        self.on_quarters = np.zeros(DAY_MS // _QUARTER_MS, np.int64)
        # The rows that wait for `settle_units`, and the evidence that it weighs.
        self.maybe_seconds: list[pl.DataFrame] = []
        self.early_count = 0
        self._now_ms = now_ms()

    def add(self, batch: pl.DataFrame, refused: pl.DataFrame) -> None:
        """Takes a batch with `row`, `time`, `id_hash` and `maybe_seconds`, and the problems that the decoder found."""
        batch = batch.select("row", "time", "id_hash", "maybe_seconds")
        if len(refused):
            self.problems.append(refused)
            batch = without_rows(batch.lazy(), refused["row"]).collect()
        try:
            check_time(batch["time"].to_numpy().max(initial=0), self._now_ms)
        except InvalidEventError as error:
            ahead = batch["time"] > self._now_ms + MAX_AHEAD_MS
            self.refuse(batch.filter(ahead), str(error))
            batch = batch.filter(~ahead)
        self.early_count += batch.select(surely_early(pl.col("time")).sum()).item()
        if batch["maybe_seconds"].any():
            self.maybe_seconds.append(batch.filter("maybe_seconds"))
            batch = batch.filter(~pl.col("maybe_seconds"))
        self.accept(batch)

    def accept(self, rows: pl.DataFrame) -> None:
        if len(rows):
            times = rows["time"].cast(pl.Int64).to_numpy()
            self.row_count += len(rows)
            self.extremes_ms += int(times.min()), int(times.max())
            self.id_hashes.append(rows["id_hash"])
            quarters = times[times % _QUARTER_MS == 0] % DAY_MS // _QUARTER_MS
            self.on_quarters += np.bincount(quarters, minlength=len(self.on_quarters))

    def refuse(self, rows: pl.DataFrame, problem: str | None) -> None:
        self.problems.append(rows.select("row", problem=pl.lit(problem, pl.String)))


def settle_units(folder: Collection[ScanStats]) -> None:
    """Refuses the times that look like epoch seconds, unless the folder's other times show that it starts in 1970."""
    waiting = [(stats, rows) for stats in folder for rows in stats.maybe_seconds]
    meant = counts_from_zero(sum(stats.early_count for stats in folder), sum(len(rows) for _, rows in waiting))
    for stats, rows in waiting:
        if meant:
            stats.accept(rows)
        else:
            stats.refuse(rows, wrong_unit(rows["time"][0]))


def midnights(folder: Mapping[str, ScanStats]) -> dict[str, list[int]]:
    """By topic, the UTC times of day at which so many events fall that only their day can be known.

    That matters only beside applications that have a time of day. Summer time gives a zone two such midnights.
    """
    applications = folder[topics.APPLICATIONS]
    if 2 * applications.on_quarters.sum() >= applications.row_count:
        return {}
    found = {
        topic: (np.flatnonzero(stats.on_quarters >= max(20, stats.row_count / 20)) * _QUARTER_MS).tolist()
        for topic, stats in folder.items()
        if topic in (topics.ACTIVITY, topics.OUTCOMES)
    }
    return {topic: times_ms for topic, times_ms in found.items() if times_ms}
