"""What is noted of a history's rows as they go by, so that opening it reads each file once."""

import polars as pl

from lendstream.events.decoding import InvalidEventError, check_time
from lendstream.events.inputs import MAX_AHEAD_MS
from lendstream.times import now_ms

_APPLICANT, _EVENT = (pl.col(name).cast(pl.String) for name in ("applicant_id", "event_id"))
# Equal for an event and its repeats, and for hardly any others.
FINGERPRINT = (_APPLICANT.hash(1) ^ _EVENT.hash(2)).alias("fingerprint")
NO_PROBLEMS = pl.DataFrame(schema={"row": pl.Int64, "problem": pl.String})


def without_rows(table: pl.LazyFrame, rows: pl.Series) -> pl.LazyFrame:
    return table.filter(~pl.col("row").is_in(rows.implode())) if len(rows) else table


class Census:
    """Of one topic in one folder."""

    def __init__(self) -> None:
        # The invalid rows, each with its `problem`.
        self.problems = [NO_PROBLEMS]
        # Of the valid rows: the earliest and latest time of each batch, and every fingerprint.
        self.extremes_ms: list[int] = []
        self.fingerprints: list[pl.Series] = []
        self._now_ms = now_ms()

    def add(self, batch: pl.DataFrame, refused: pl.DataFrame) -> None:
        """`batch` has `row`, `time` and `fingerprint`. `refused` are the problems that the decoder found in it."""
        batch = batch.select("row", "time", "fingerprint")
        if len(refused):
            self.problems.append(refused)
            batch = without_rows(batch.lazy(), refused["row"]).collect()
        try:
            check_time(batch["time"].to_numpy().max(initial=0), self._now_ms)
        except InvalidEventError as error:
            ahead = batch["time"] > self._now_ms + MAX_AHEAD_MS
            self.problems.append(batch.filter(ahead).select("row", problem=pl.lit(str(error))))
            batch = batch.filter(~ahead)
        if len(batch):
            times = batch["time"].to_numpy()
            self.extremes_ms += int(times.min()), int(times.max())
            self.fingerprints.append(batch["fingerprint"])
