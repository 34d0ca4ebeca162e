"""Finds the rows of a history that the engine would not keep, in one pass over its ids and times."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import polars as pl

from lendstream.events import topics
from lendstream.events.inputs import MAX_AHEAD_MS
from lendstream.history.columns import EVENT_COLUMNS
from lendstream.history.folder import hold_parts, topic_files
from lendstream.history.parts import Part, PartReader
from lendstream.times import now_ms

_ROW, _TIME = pl.col("row"), pl.col("time")
_NO_ROWS = pl.Series("row", [], pl.Int64)


def without_rows(table: pl.LazyFrame, rows: pl.Series) -> pl.LazyFrame:
    return table.filter(~_ROW.is_in(rows.implode())) if len(rows) else table


@dataclass(frozen=True)
class TopicAudit:
    parts: list[Part]
    # Every row, whatever became of it.
    events: pl.LazyFrame
    # The rows that become dead letters.
    invalid: pl.Series


class Audit:
    def __init__(self, folders: Sequence[Path]) -> None:
        for folder in folders:
            hold_parts(folder, self)
        self.notes: list[str] = []
        self.repeats = 0
        # The times of the first and last valid event of each folder that has any.
        self.spans: dict[Path, tuple[int, int]] = {}
        self.topics = {topic: self._read(topic, folders) for topic in topics.INPUT_TOPICS}
        self.left_out = {topic: audit.invalid for topic, audit in self.topics.items()}
        requests = self.kept(topics.APPLICANTS).filter("erase")
        self.erasures = requests.group_by("applicant_id").agg(erased_until=_TIME.max()).collect()
        self._leave_out_erased()
        # The requests themselves are replayed, so that the workers bar those people too.
        requested = requests.select("row").collect()["row"]
        self.not_replayed = self.left_out | {
            topics.APPLICANTS: self.left_out[topics.APPLICANTS].filter(
                ~self.left_out[topics.APPLICANTS].is_in(requested.implode())
            )
        }
        self._leave_out_repeats()

    def kept(self, topic: str) -> pl.LazyFrame:
        return without_rows(self.topics[topic].events, self.left_out[topic])

    def _read(self, topic: str, folders: Sequence[Path]) -> TopicAudit:
        parts: list[Part] = []
        invalid = [_NO_ROWS]
        reader = PartReader(topic)
        for folder in folders:
            if found := list(reader.read(topic_files(folder, topic))):
                problems = self._check_times(folder, found)
                self._explain(topic, problems, reader)
                invalid.append(problems["row"])
                parts += found
        empty = pl.LazyFrame(schema={"row": pl.Int64(), **EVENT_COLUMNS[topic]})
        return TopicAudit(
            parts, pl.concat([empty, *(part.events for part in parts)], how="diagonal"), pl.concat(invalid)
        )

    def _check_times(self, folder: Path, parts: list[Part]) -> pl.DataFrame:
        """Notes the span of the valid events, and returns every problem."""
        problems = pl.concat(part.problems for part in parts)
        times = without_rows(pl.concat(part.events.select("row", "time") for part in parts), problems["row"])
        ahead = pl.col("time") > now_ms() + MAX_AHEAD_MS
        future, span = pl.collect_all(
            [
                times.filter(ahead).select("row", problem=pl.lit("`time` is over five minutes ahead of now")),
                times.filter(~ahead).select(first=_TIME.min(), last=_TIME.max()),
            ]
        )
        first, last = span.row(0)
        if first is not None:
            known = self.spans.get(folder, (first, last))
            self.spans[folder] = min(first, known[0]), max(last, known[1])
        return pl.concat([problems, future])

    def _explain(self, topic: str, problems: pl.DataFrame, reader: PartReader) -> None:
        causes = problems.group_by("problem").agg(_ROW.min(), pl.len()).sort("len", "row", descending=[True, False])
        lines = [
            f"{count:,} like {reader.locate(row)}: {problem}" for problem, row, count in causes.head(5).iter_rows()
        ]
        if lines:
            self.notes.append("\n  ".join([f"Left out {len(problems):,} invalid rows of {topic}:", *lines]))

    def _leave_out_erased(self) -> None:
        if len(self.erasures):
            erased = (
                self._keys()
                .join(self.erasures.lazy(), on="applicant_id")
                .filter(pl.col("time") <= pl.col("erased_until"))
            )
            self._leave_out(erased.select("topic", "row").collect(), "of people who asked to be erased")

    def _leave_out_repeats(self) -> None:
        # Sorting hashes takes a fraction of the time and memory of comparing every id.
        identity = pl.struct("applicant_id", "event_id")
        hashes = np.sort(self._keys().select(identity.hash()).collect().to_series().to_numpy())
        shared = pl.Series(hashes[1:][hashes[1:] == hashes[:-1]])
        if len(shared):
            suspects = self._keys().filter(identity.hash().is_in(shared.implode())).collect()
            repeats = suspects.sort("time", maintain_order=True).filter(~identity.is_first_distinct())
            self.repeats = len(repeats)
            self._leave_out(repeats, "that repeat an earlier event_id")

    def _keys(self) -> pl.LazyFrame:
        return pl.concat(
            self.kept(topic).select("row", "applicant_id", "event_id", "time", topic=pl.lit(topic))
            for topic in topics.INPUT_TOPICS
        )

    def _leave_out(self, rows: pl.DataFrame, why: str) -> None:
        for topic, earlier in self.left_out.items():
            self.left_out[topic] = pl.concat([earlier, rows.filter(pl.col("topic") == topic)["row"]])
        if len(rows):
            self.notes.append(f"Left out {len(rows):,} events {why}.")
