"""Which of an erased person's rows go, and which the legal hold keeps.

Regulation B (12 CFR 1002.12) asks US lenders to keep an application and its decision for 25 months from the notice to
the applicant, and a withdrawn one too. So all rows of one application are held together.
"""

import json
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

import polars as pl

from lendstream.events import topics
from lendstream.history.folder import topic_files
from lendstream.history.spool import height, scan_parquet
from lendstream.times import DAY_MS

_TIME, _CUTOFF = pl.col("time"), pl.col("erased_until")
_APPLICATION = "applicant_id", "application_id"
# An application, its scores, and the lender's answer or the applicant's withdrawal.
HELD = {
    topics.APPLICATIONS: pl.lit(True),
    topics.CREDIT_SCORES: pl.lit(True),
    topics.OUTCOMES: pl.col("outcome").is_in(["approved", "rejected", "abandoned"]),
}
# How long a lender may take to give notice.
_NOTICE_MS = 30 * DAY_MS
_JSON_TEXT = re.compile(r'"((?:[^"\\]|\\.)*+)"?')

NO_ERASURES = pl.DataFrame(schema={"applicant_id": pl.String, "erased_until": pl.Int64})


def erasures_in(tables: Iterable[pl.LazyFrame], known: pl.DataFrame = NO_ERASURES) -> pl.DataFrame:
    """Each erased applicant's cut-off, from those `applicants` tables. A request is recorded with it as its time."""
    requests = (table.filter("erase").select("applicant_id", erased_until=_TIME) for table in tables)
    return pl.concat([known.lazy(), *requests]).group_by("applicant_id").max().collect()


def holds_in(folder: Path, applicant_ids: pl.Series, hold_ms: int) -> pl.DataFrame:
    """For each application of these people, `held_until`: when its hold ends.

    The notice counts as given with the latest answer. For an application or a revision that has none, it counts as
    given 30 days later, which is the last day allowed.
    """
    rows = [
        scan_parquet(path)
        .filter(is_held, pl.col("applicant_id").is_in(applicant_ids.implode()))
        .select(*_APPLICATION, "time", is_answer=topic == topics.OUTCOMES)
        for topic, is_held in HELD.items()
        for path in (topic_files(folder, topic) if len(applicant_ids) else ())
    ]
    schema = pl.Schema({"applicant_id": str, "application_id": str, "time": int, "is_answer": bool})
    answered, applied = _TIME.filter("is_answer").max(), _TIME.filter(~pl.col("is_answer")).max()
    notice = (
        pl.when(answered >= applied.fill_null(answered)).then(answered).otherwise(applied + min(_NOTICE_MS, hold_ms))
    )
    return (
        pl.concat([pl.LazyFrame(schema=schema), *rows])
        .group_by(_APPLICATION)
        .agg(held_until=notice + hold_ms)
        .collect()
    )


@dataclass(frozen=True)
class Retention:
    erasures: pl.DataFrame
    # The applications that are still on hold. None holds them all, until their other rows have been looked at.
    held: pl.DataFrame | None = None

    def remains(self, topic: str, table: pl.LazyFrame) -> pl.LazyFrame:
        """The rows that stay."""
        if self.erasures.is_empty():
            return table
        # A row from a fast clock is dated after the cut-off, though it came before the request.
        spared = pl.min_horizontal("time", "arrived") > _CUTOFF
        if topic == topics.DEAD_LETTERS:
            # With no sound time of its own, the message may be older than its dead letter.
            spared &= (pl.col("arrived") >= _TIME).fill_null(False)
            table = table.filter(~self._quotes_erased_id())
        elif topic == topics.APPLICANTS:
            # The request itself stays, since it is what keeps the person out of a later replay.
            spared |= pl.col("erase").fill_null(False)
        elif topic in HELD and self.held is None:
            spared |= HELD[topic]
        elif topic in HELD and self.held is not None:
            spared |= HELD[topic] & pl.struct(_APPLICATION).is_in(self.held.select(_APPLICATION).to_struct().implode())
        joined = table.join(self.erasures.lazy(), on="applicant_id", how="left", maintain_order="left")
        return joined.filter(_CUTOFF.is_null() | spared).drop("erased_until")

    def rewrites(self, folder: Path, topic: str) -> Iterator[tuple[Path, pl.LazyFrame]]:
        """The topic's parts that hold rows to erase, each with what is to remain of it."""
        for path in topic_files(folder, topic) if len(self.erasures) else ():
            part = scan_parquet(path)
            if height(remains := self.remains(topic, part)) < height(part):
                yield path, remains

    def _quotes_erased_id(self) -> pl.Expr:
        """For a dead letter that names nobody, whether its message has an erased person's id as one of its texts."""
        erased = set(self.erasures["applicant_id"])

        def quotes(message: bytes) -> bool:
            return not erased.isdisjoint(map(_unescaped, _JSON_TEXT.findall(message.decode(errors="replace"))))

        unnamed = pl.when(pl.col("applicant_id").is_null()).then(pl.col("original").str.decode("base64", strict=False))
        return unnamed.map_elements(quotes, pl.Boolean).fill_null(False)


def _unescaped(text: str) -> str:
    try:
        return json.loads(f'"{text}"') if "\\" in text else text
    except ValueError:
        return text
