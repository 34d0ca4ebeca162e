"""Finds the rows of a history that the engine would not keep, and numbers the applications' revisions."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import polars as pl

from lendstream.events import topics
from lendstream.events.decoding import EpochSecondsError, Event, InvalidEventError, event_decoder, read_event
from lendstream.events.erasure import erased_until
from lendstream.events.values import fingerprint, fold
from lendstream.history.columns import EVENT_COLUMNS, AttributeKey
from lendstream.history.folder import hold_parts, topic_files
from lendstream.history.outputs import scan_outputs
from lendstream.history.parquet import KAFKA_PLACE
from lendstream.history.parts import Part, PartReader
from lendstream.history.scan_stats import ID_HASH, NO_PROBLEMS, ScanStats, midnights, settle_units, without_rows
from lendstream.history.spool import in_batches
from lendstream.times import format_time, now_ms

_ROW, _TIME = pl.col("row"), pl.col("time")


@dataclass
class TopicRows:
    """Every row of one input topic, and which of them are left out."""

    topic: str
    parts: list[Part] = field(default_factory=list)
    # The rows that become dead letters.
    invalid: pl.Series = field(default_factory=NO_PROBLEMS["row"].clear)
    # Those, and the rows that would mislead a replay: erased people's, and those that the workers overruled.
    not_replayed: pl.Series = field(default_factory=NO_PROBLEMS["row"].clear)
    # Every row that the engine would not keep.
    left_out: pl.Series = field(default_factory=NO_PROBLEMS["row"].clear)

    def all(self, fields: Iterable[str] = ()) -> pl.LazyFrame:
        """Every row, with `row`, the topic's own fields, and the columns of these attributes."""
        names: dict[str, list[str]] = {}
        for name in dict.fromkeys(fields):
            names.setdefault(fold(name), []).append(name)
        tables = (
            part.source.select("row", *part.columns, *part.attribute_columns(names)) if names else part.events
            for part in self.parts
        )
        empty = pl.LazyFrame(schema={"row": pl.Int64(), **EVENT_COLUMNS[self.topic]})
        return pl.concat([empty, *tables], how="diagonal")

    def kept(self, fields: Iterable[str] = ()) -> pl.LazyFrame:
        return without_rows(self.all(fields), self.left_out)

    def count_attributes(self, before_ms: int) -> Counter[AttributeKey]:
        """How many of the kept rows before that time have each attribute, as it was spelt."""
        counts: Counter[AttributeKey] = Counter()
        for part in self.parts:
            counts.update(part.count_attributes(~_ROW.is_in(self.left_out.implode()) & (before_ms > _TIME)))
        return counts

    def messages(self, rows: pl.Series) -> Iterator[pl.DataFrame]:
        """Batches of `row` and `message`, the JSON that each of these rows stands for."""
        for part in self.parts:
            if len(wanted := rows.filter(rows.is_between(part.first_row, part.last_row))):
                for batch in in_batches(part.source.filter(_ROW.is_in(wanted.implode()))):
                    yield batch.select("row", part.message)

    def decoded(self, rows: pl.Series) -> Iterator[tuple[int, Event]]:
        """Each of these valid rows, with its event as it was sent."""
        decode = event_decoder(self.topic)
        for batch in self.messages(rows):
            for row, message in batch.iter_rows():
                try:
                    yield row, decode(message)
                except EpochSecondsError as error:
                    yield row, error.event


class Audit:
    """Reads the input topics of some folders, and applies the engine's rules on which events count."""

    def __init__(self, folders: Sequence[Path]) -> None:
        self.notes: list[str] = []
        # By topic, the times of day that stand for a whole day.
        self.midnights: dict[str, list[int]] = {}
        # The times of the first and last valid event of each folder that has any.
        self.spans: dict[Path, tuple[int, int]] = {}
        self.topics = {topic: TopicRows(topic) for topic in topics.INPUT_TOPICS}
        readers = {topic: PartReader(topic) for topic in self.topics}
        id_hashes = self._read(folders, readers)
        # `erased_until` for each `applicant_id` that asked to be erased.
        self.erasures = self._leave_out_erased()
        self._leave_out_overruled(folders, readers)
        # The rows that have an earlier row's id: with the same content, and with other content.
        self.repeats = self.reused_ids = 0
        for topic, hashes in id_hashes.items():
            self._leave_out_repeats(self.topics[topic], hashes)
        self._tell(self.repeats, "that repeat an earlier event")
        self._tell(
            self.reused_ids, "that have the event_id of an earlier event, but other content. Each needs its own id"
        )
        # The `revision` column of the applications.
        self.revision = self._number_revisions(self.topics[topics.APPLICATIONS])

    def _read(self, folders: Sequence[Path], readers: dict[str, PartReader]) -> dict[str, pl.Series]:
        """Returns the hashes of the valid rows' ids, by topic."""
        id_hashes = {topic: pl.Series(dtype=pl.UInt64) for topic in self.topics}
        for folder in folders:
            hold_parts(folder, self)
            stats = {topic: ScanStats() for topic in self.topics}
            for topic, rows in self.topics.items():
                rows.parts += readers[topic].read(topic_files(folder, topic), stats[topic])
            settle_units(stats.values())
            for topic, rows in self.topics.items():
                problems = pl.concat(stats[topic].problems)
                self._explain(topic, problems, readers[topic])
                rows.invalid = rows.not_replayed = rows.left_out = pl.concat([rows.invalid, problems["row"]])
                for batch in stats[topic].id_hashes:
                    id_hashes[topic].append(batch)
            if times_ms := [time_ms for each in stats.values() for time_ms in each.extremes_ms]:
                self.spans[folder] = min(times_ms), max(times_ms)
            for topic, times_ms in midnights(stats).items():
                self.midnights.setdefault(topic, []).extend(times_ms)
                self.notes.append(
                    f"Many events of {topic} are at exactly {format_time(times_ms[0])[11:16]} UTC, as if only their "
                    "day were known. Training dates them at the end of that day, since they may have followed its "
                    "applications. A replay takes them as they are."
                )
        return id_hashes

    def _explain(self, topic: str, problems: pl.DataFrame, reader: PartReader) -> None:
        causes = problems.group_by("problem").agg(_ROW.min(), pl.len()).sort("len", "row", descending=[True, False])
        lines = [
            f"{count:,} like {reader.locate(row)}: {problem}" for problem, row, count in causes.head(5).iter_rows()
        ]
        if lines:
            self.notes.append("\n  ".join([f"Left out {len(problems):,} invalid rows of {topic}:", *lines]))

    def _leave_out_erased(self) -> pl.DataFrame:
        updates = self.topics[topics.APPLICANTS]
        requests = updates.kept().filter("erase").select("row", "applicant_id", "time").collect()
        cutoffs = [
            (applicant_id, erased_until(time_ms, time_ms, live=False))
            for _, applicant_id, time_ms in requests.iter_rows()
        ]
        # The engine honours a request even if its time is wrong.
        for message in (message for batch in updates.messages(updates.invalid) for message in batch["message"]):
            with suppress(InvalidEventError):
                if (event := read_event(topics.APPLICANTS, message, now_ms())).erase:
                    cutoffs.append((event.applicant_id, event.time))
        schema = {"applicant_id": pl.String, "erased_until": pl.Int64}
        erasures = pl.DataFrame(cutoffs, schema, orient="row").group_by("applicant_id").max()
        count = 0
        for rows in self.topics.values() if cutoffs else ():
            theirs = rows.kept().join(erasures.lazy(), on="applicant_id").filter(pl.col("erased_until") >= _TIME)
            erased = theirs.select("row").collect()["row"]
            rows.not_replayed = rows.left_out = pl.concat([rows.left_out, erased])
            count += len(erased)
        # The requests themselves are replayed, so that the workers bar those people too.
        updates.not_replayed = updates.left_out.filter(~updates.left_out.is_in(requests["row"].implode()))
        self._tell(count, "of people who asked to be erased")
        return erasures

    def _leave_out_overruled(self, folders: Sequence[Path], readers: dict[str, PartReader]) -> None:
        """Leaves out recorded rows that became dead letters, where an accepted row has their id or their application.

        Live, the first to arrive is kept. By its time alone, a row that came later could take that one's place.
        """
        paths = [path for folder in folders for path in topic_files(folder, topics.DEAD_LETTERS)]
        count = 0
        for topic, rows in self.topics.items():
            if not paths or not readers[topic].kafka_places:
                continue
            letters = scan_outputs(topics.DEAD_LETTERS, paths).filter(pl.col("topic") == topic)
            places = pl.concat(readers[topic].kafka_places).join(letters, on=KAFKA_PLACE, how="semi")
            if (dead := places.collect()["row"]).is_empty():
                continue
            for name in ["event_id", *["application_id"] * (topic == topics.APPLICATIONS)]:
                keys = ["applicant_id", name]
                refused = rows.kept().filter(_ROW.is_in(dead.implode()))
                rivals = without_rows(rows.kept(), dead).join(refused, on=keys, how="semi")
                overruled = refused.join(rivals, on=keys, how="semi").select("row").collect()["row"]
                rows.left_out = pl.concat([rows.left_out, overruled])
                rows.not_replayed = pl.concat([rows.not_replayed, overruled])
                count += len(overruled)
        self._tell(count, "that the workers refused in favour of another with the same id or application")

    def _leave_out_repeats(self, rows: TopicRows, id_hashes: pl.Series) -> None:
        # Sorting hashes takes a fraction of the time and memory of comparing every id.
        ordered = id_hashes.to_numpy(writable=True)
        ordered.sort()
        shared = pl.Series(np.extract(ordered[1:] == ordered[:-1], ordered[1:]))
        if shared.is_empty():
            return
        suspects = rows.kept().filter(ID_HASH.is_in(shared.implode())).select("row", "applicant_id", "event_id", "time")
        paired = (
            suspects.collect().sort("time", "row").select("row", first=_ROW.first().over("applicant_id", "event_id"))
        )
        repeats = paired.filter(pl.col("first") != _ROW)
        rows.left_out = pl.concat([rows.left_out, repeats["row"]])
        reused = _count_changed(rows, repeats)
        self.repeats += len(repeats) - reused
        self.reused_ids += reused

    def _number_revisions(self, rows: TopicRows) -> pl.Expr:
        """Also leaves out each version that has the fields of the one before."""
        application = pl.struct("applicant_id", "application_id")
        submissions = rows.kept().select("row", "applicant_id", "application_id", "time")
        versions = submissions.filter(application.is_duplicated()).collect().sort("time", "row")
        first = pl.lit(1, pl.Int64)
        if versions.is_empty():
            return first.alias("revision")
        fields = {row: fingerprint(event.attributes) for row, event in rows.decoded(versions["row"])}
        versions = versions.with_columns(fields=pl.Series([fields[row] for row in versions["row"]]))
        changed = pl.col("fields").ne_missing(pl.col("fields").shift())
        versions = versions.select(
            "row", changed=changed.over(application), revision=changed.cum_sum().over(application)
        )
        unchanged = versions.filter(~pl.col("changed"))["row"]
        rows.left_out = pl.concat([rows.left_out, unchanged])
        self._tell(len(unchanged), "that send an application again, unchanged")
        revision = _ROW.replace_strict(versions["row"], versions["revision"], default=first, return_dtype=pl.Int64)
        return revision.alias("revision")

    def _tell(self, count: int, why: str) -> None:
        if count:
            self.notes.append(f"Left out {count:,} events {why}.")


def _count_changed(rows: TopicRows, repeats: pl.DataFrame) -> int:
    """How many of the pairs of `row` and `first` differ in more than spelling."""
    if repeats.is_empty():
        return 0
    # Most repeats are the same bytes again, and need no decoding.
    batches = rows.messages(pl.concat([repeats["row"], repeats["first"]]))
    texts = pl.concat(batch.select("row", pl.col("message").hash()) for batch in batches)
    own, earlier = (pl.col(name).replace_strict(texts["row"], texts["message"]) for name in ("row", "first"))
    unlike = repeats.filter(own != earlier)
    contents = {row: _content(event) for row, event in rows.decoded(pl.concat([unlike["row"], unlike["first"]]))}
    return sum(contents[row] != contents[first] for row, first in unlike.iter_rows())


def _content(event: Event) -> int:
    own = event.time, event.application_id, event.action, event.outcome, event.period, event.time_zone
    return hash((*own, bool(event.erase), fingerprint(event.consent), fingerprint(event.attributes)))
