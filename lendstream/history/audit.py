"""Finds the rows of a history that the engine would not keep."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import polars as pl

from lendstream.events import topics
from lendstream.events.decoding import event_decoder
from lendstream.events.values import fingerprint
from lendstream.history.census import FINGERPRINT, NO_PROBLEMS, Census, without_rows
from lendstream.history.columns import EVENT_COLUMNS
from lendstream.history.folder import hold_parts, topic_files
from lendstream.history.parts import Part, PartReader
from lendstream.history.spool import in_batches

_ROW, _TIME = pl.col("row"), pl.col("time")


@dataclass(frozen=True)
class TopicAudit:
    parts: list[Part]
    # Every row, whatever became of it.
    events: pl.LazyFrame
    # The rows that become dead letters.
    invalid: pl.Series

    def messages(self, rows: pl.Series) -> Iterator[tuple[int, bytes]]:
        """Each of these rows, with the JSON message that it stands for."""
        for part in self.parts:
            if len(wanted := rows.filter(rows.is_between(part.first_row, part.last_row))):
                for batch in in_batches(part.source.filter(_ROW.is_in(wanted.implode()))):
                    yield from batch.select("row", part.message).iter_rows()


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
        # The `revision` column of the applications.
        self.revision = self._number_revisions()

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

    def _number_revisions(self) -> pl.Expr:
        """Also leaves out each version that has the fields of the one before."""
        application = pl.struct("applicant_id", "application_id")
        submissions = self.kept(topics.APPLICATIONS).select("row", "applicant_id", "application_id", "time")
        versions = submissions.filter(application.is_duplicated()).collect().sort("time", "row")
        first = pl.lit(1, pl.Int64).alias("revision")
        if versions.is_empty():
            return first
        decode = event_decoder(topics.APPLICATIONS)
        fields = {
            row: fingerprint(decode(message).attributes)
            for row, message in self.topics[topics.APPLICATIONS].messages(versions["row"])
        }
        versions = versions.with_columns(fields=pl.Series([fields[row] for row in versions["row"]]))
        changed = pl.col("fields").ne_missing(pl.col("fields").shift())
        versions = versions.with_columns(
            changed=changed.over(application), revision=changed.cum_sum().over(application)
        )
        unchanged = versions.filter(~pl.col("changed")).with_columns(topic=pl.lit(topics.APPLICATIONS))
        self._leave_out(unchanged, "that send an application again, unchanged")
        return _ROW.replace_strict(versions["row"], versions["revision"], default=first, return_dtype=pl.Int64).alias(
            "revision"
        )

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
