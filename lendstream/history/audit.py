"""Finds the rows of a history that the engine would not keep."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import polars as pl

from lendstream.events import topics
from lendstream.history.census import FINGERPRINT, NO_PROBLEMS, Census, without_rows
from lendstream.history.columns import EVENT_COLUMNS
from lendstream.history.folder import hold_parts, topic_files
from lendstream.history.parts import Part, PartReader

_ROW, _TIME = pl.col("row"), pl.col("time")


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
        fingerprints = pl.Series(dtype=pl.UInt64)
        self.topics = {topic: self._read(topic, folders, fingerprints) for topic in topics.INPUT_TOPICS}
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
        self._leave_out_repeats(fingerprints)

    def kept(self, topic: str) -> pl.LazyFrame:
        return without_rows(self.topics[topic].events, self.left_out[topic])

    def _read(self, topic: str, folders: Sequence[Path], fingerprints: pl.Series) -> TopicAudit:
        """Appends the valid rows' fingerprints."""
        parts: list[Part] = []
        invalid = [NO_PROBLEMS["row"]]
        reader = PartReader(topic)
        for folder in folders:
            parts += reader.read(topic_files(folder, topic), census := Census())
            problems = pl.concat(census.problems)
            self._explain(topic, problems, reader)
            invalid.append(problems["row"])
            for batch in census.fingerprints:
                fingerprints.append(batch)
            if times_ms := [*census.extremes_ms, *self.spans.get(folder, ())]:
                self.spans[folder] = min(times_ms), max(times_ms)
        empty = pl.LazyFrame(schema={"row": pl.Int64(), **EVENT_COLUMNS[topic]})
        return TopicAudit(
            parts, pl.concat([empty, *(part.events for part in parts)], how="diagonal"), pl.concat(invalid)
        )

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

    def _leave_out_repeats(self, fingerprints: pl.Series) -> None:
        # Sorting hashes takes a fraction of the time and memory of comparing every id.
        ordered = fingerprints.sort()
        shared = ordered[1:].filter(ordered[1:] == ordered[:-1])
        if len(shared):
            identity = pl.struct("applicant_id", "event_id")
            suspects = self._keys().filter(FINGERPRINT.is_in(shared.implode())).collect()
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
