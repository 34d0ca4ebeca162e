"""Which of an erased person's rows go, and which a retention hold keeps."""

from collections.abc import Iterable, Iterator
from pathlib import Path

import polars as pl

from lendstream.events import topics
from lendstream.history.folder import topic_files
from lendstream.history.spool import height, scan_parquet

_TIME = pl.col("time")
# An application, its score, and the lender's answer.
HELD = {
    topics.APPLICATIONS: pl.lit(True),
    topics.CREDIT_SCORES: pl.lit(True),
    topics.OUTCOMES: pl.col("outcome").is_in(["approved", "rejected"]),
}
NO_ERASURES = pl.DataFrame(schema={"applicant_id": pl.String, "erased_until": pl.Int64})


def erasures_in(tables: Iterable[pl.LazyFrame], known: pl.DataFrame = NO_ERASURES) -> pl.DataFrame:
    """Each erased applicant, with the time of their latest request among those `applicants` tables."""
    requests = (table.filter("erase").select("applicant_id", erased_until=_TIME) for table in tables)
    return pl.concat([known.lazy(), *requests]).group_by("applicant_id").max().collect()


def without_erased(topic: str, table: pl.LazyFrame, erasures: pl.DataFrame, held_from_ms: int) -> pl.LazyFrame:
    # A dead letter may have no time of its own.
    spared = (pl.coalesce("time", "arrived") > pl.col("erased_until")).fill_null(True)
    if topic in HELD:
        spared |= HELD[topic] & (held_from_ms <= _TIME)
    if topic == topics.APPLICANTS:
        # The request itself stays, since it is what keeps the person out of a later replay.
        spared |= pl.col("erase").fill_null(False)
    return (
        table.join(erasures.lazy(), on="applicant_id", how="left", maintain_order="left")
        .filter(spared)
        .drop("erased_until")
    )


def rewrites(
    folder: Path, topic: str, erasures: pl.DataFrame, held_from_ms: int
) -> Iterator[tuple[Path, pl.LazyFrame]]:
    """The topic's parts that hold rows to erase, each with what is to remain of it."""
    for path in topic_files(folder, topic) if len(erasures) else ():
        part = scan_parquet(path)
        remains = without_erased(topic, part, erasures, held_from_ms)
        if height(remains) < height(part):
            yield path, remains
