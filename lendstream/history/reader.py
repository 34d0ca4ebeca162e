"""Opens a history: a folder of past events."""

from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace
from operator import attrgetter
from pathlib import Path
from typing import Protocol, Self

import polars as pl

from lendstream._util.progress import notice
from lendstream.errors import UserError
from lendstream.events import topics
from lendstream.events.control import Span
from lendstream.events.decoding import Event
from lendstream.events.values import Codes, fold, merge_codes
from lendstream.history.audit import Audit
from lendstream.history.columns import (
    AttributeKey,
    Kind,
    attribute_column,
    attributes_among,
    without_codes,
    worth_a_column,
)
from lendstream.history.folder import MANIFEST, read_manifest, topic_files
from lendstream.history.outputs import scan_outputs
from lendstream.history.scan_stats import EARLY_UNTIL_MS, without_rows
from lendstream.history.spool import height
from lendstream.times import DAY_MS, NEVER, format_time, now_ms, to_ms

# Histories that are further apart than this may have missed outcomes in between.
_LONGEST_GAP_MS = DAY_MS
_TIME = pl.col("time")


class EventSource(Protocol):
    """The part of `History` that labels need. The monitor has one over live events, and so gets the same labels."""

    def scan(self, topic: str, fields: Iterable[str] | None = None) -> pl.LazyFrame: ...
    def outputs(self, topic: str) -> pl.LazyFrame: ...
    def watched_until(self, time_ms: pl.Expr) -> pl.Expr: ...


@dataclass(frozen=True)
class History:
    """One or more folders of past events, read as one. Make it with `History.open`."""

    paths: tuple[Path, ...]
    audit: Audit
    # The stretches of time that are covered without a gap, in order.
    spans: tuple[tuple[int, int], ...]
    # The time that each folder covers. Labels overlook a short gap between two, but a window may not.
    extents: tuple[Span, ...] = ()
    # The values that stand for "no value". `scan` gives null for them.
    missing: Codes = field(default_factory=dict)
    # Whether nothing happened before the first event.
    whole_from_start: bool = False
    before_ms: int = NEVER
    days_ended: bool = False
    _outputs: dict[tuple[str, tuple[Path, ...]], pl.LazyFrame] = field(default_factory=dict, repr=False)
    _counts: dict[str, Counter[AttributeKey]] = field(default_factory=dict, init=False, repr=False)

    @classmethod
    def open(cls, *folders: Path | str, tell: Callable[[str], None] = notice) -> Self:
        """Reads one history, or several as one, and tells what it leaves out."""
        manifests = {Path(folder): read_manifest(Path(folder)) for folder in folders}
        audit = Audit(list(manifests))
        spans: list[tuple[int, int]] = []
        extents: list[Span] = []
        for folder, (start_ms, end_ms) in sorted(audit.spans.items(), key=lambda item: item[1]):
            if stated := manifests[folder].complete_until:
                end_ms = min(to_ms(stated), now_ms())
                if end_ms < EARLY_UNTIL_MS < start_ms:
                    raise UserError(
                        f"{folder / MANIFEST}: complete_until is {format_time(end_ms)}, long before the first event. "
                        "If it is in epoch seconds, write it as a time such as 2026-06-30T00:00:00Z."
                    )
            extents.append(Span(-NEVER if manifests[folder].whole_from_start else start_ms, end_ms + 1))
            if spans and start_ms - spans[-1][1] <= _LONGEST_GAP_MS:
                spans[-1] = spans[-1][0], max(spans[-1][1], end_ms)
                continue
            if spans:
                audit.notes.append(
                    f"No history covers {format_time(spans[-1][1])} to {format_time(start_ms)}. "
                    "Labels that would have matured in or after that gap are left out."
                )
            spans.append((start_ms, end_ms))
        for note in audit.notes:
            tell(note)
        earliest = min(audit.spans, key=audit.spans.__getitem__, default=None)
        return cls(
            paths=tuple(manifests),
            audit=audit,
            spans=tuple(spans) or ((0, 0),),
            extents=tuple(extents),
            missing=merge_codes(*(manifest.missing for manifest in manifests.values())),
            whole_from_start=earliest is not None and manifests[earliest].whole_from_start,
        )

    @property
    def path(self) -> Path:
        return self.paths[0]

    @property
    def notes(self) -> list[str]:
        """What was left out, and why."""
        return self.audit.notes

    @property
    def start_ms(self) -> int:
        return self.spans[0][0]

    @property
    def complete_until_ms(self) -> int:
        return min(self.spans[-1][1], self.before_ms)

    def watched_until(self, time_ms: pl.Expr) -> pl.Expr:
        """For each time, the end of the stretch that the history covers without a gap from then on."""
        until = pl.lit(self.spans[0][1], pl.Int64)
        for start_ms, end_ms in self.spans[1:]:
            until = pl.when(time_ms >= start_ms).then(pl.lit(end_ms, pl.Int64)).otherwise(until)
        return until.clip(upper_bound=self.before_ms)

    def before(self, time_ms: int) -> Self:
        """The history as it was known just before that time."""
        return replace(self, before_ms=min(time_ms, self.before_ms))

    def with_missing(self, codes: Codes) -> Self:
        """The same history, with these missing codes as well as its own."""
        return replace(self, missing=merge_codes(self.missing, codes))

    def with_days_ended(self) -> Self:
        """The same history, with the events that are dated only by day moved to that day's last moment."""
        return replace(self, days_ended=True)

    def scan(self, topic: str, fields: Iterable[str] | None = None) -> pl.LazyFrame:
        """The events that the engine would keep, in any order, with a column for each kind of each attribute.

        With `fields`, only those attributes get columns, under the names given, whatever case they were sent in.
        Applications have a row for each `revision`. One that was sent again unchanged has no second row.
        """
        events = self.audit.topics[topic].kept(self._names(topic).values() if fields is None else fields)
        if topic == topics.APPLICATIONS:
            events = events.with_columns(self.audit.revision)
        if self.days_ended and (midnights := self.audit.midnights.get(topic)):
            events = events.with_columns(_TIME + (_TIME % DAY_MS).is_in(midnights).cast(pl.Int64) * (DAY_MS - 1))
        return self._cut(without_codes(events.drop("row"), self.missing.get(topic, {})))

    def attributes(self, topic: str) -> dict[str, set[Kind]]:
        """The kinds of value that each attribute takes, under its commonest spelling."""
        found: dict[str, set[Kind]] = {}
        for kind, name in self._attribute_counts(topic):
            found.setdefault(name, set()).add(kind)
        return dict(sorted(found.items()))

    def common_attributes(self, topic: str) -> dict[str, set[Kind]]:
        """The `attributes` that can be read all at once: every one, unless there are very many and most are rare."""
        counts: Counter[str] = Counter()
        for key, count in self._attribute_counts(topic).items():
            counts[key.name] += count
        common = set(worth_a_column(counts, height(self.scan(topic, ()))))
        return {name: kinds for name, kinds in self.attributes(topic).items() if name in common}

    def submissions(self, application_id: str) -> list[Event]:
        """Every valid event that submits the application, as it was sent, in order. It includes those left out."""
        rows = self.audit.topics[topics.APPLICATIONS]
        named = without_rows(rows.all(), rows.invalid).filter(pl.col("application_id") == application_id)
        events = [event for _, event in rows.decoded(named.select("row").collect()["row"])]
        return sorted(events, key=attrgetter("time"))

    def _names(self, topic: str) -> dict[str, str]:
        """Each attribute's commonest spelling, by its folded name."""
        rows = self.audit.topics[topic]
        spellings = Counter({key.name: 0 for part in rows.parts for key in (*part.dense, *part.sparse)})
        if len(set(map(fold, spellings))) < len(spellings):
            for key, count in rows.count_attributes(NEVER).items():
                spellings[key.name] += count
        names: dict[str, str] = {}
        for name, _ in spellings.most_common():
            names.setdefault(fold(name), name)
        return names

    def _attribute_counts(self, topic: str) -> Counter[AttributeKey]:
        """How many rows of `scan` have a value in each attribute column."""
        if topic not in self._counts:
            names, coded = self._names(topic), set(map(fold, self.missing.get(topic, ())))
            counts: Counter[AttributeKey] = Counter()
            for (kind, name), count in self.audit.topics[topic].count_attributes(self.before_ms).items():
                if fold(name) not in coded:
                    counts[AttributeKey(kind, names[fold(name)])] += count
            events = self.scan(topic, [names[name] for name in coded & names.keys()])
            if keys := attributes_among(events.collect_schema()):
                found = events.select(pl.col(attribute_column(*key)).count() for key in keys).collect()
                counts.update(dict(zip(keys, found.row(0), strict=True)))
            self._counts[topic] = +counts
        return self._counts[topic]

    def outputs(self, topic: str, *extra_files: Path) -> pl.LazyFrame:
        """An output topic's records. Times are epoch milliseconds, objects and lists JSON text, absent fields null."""
        paths = (*(path for folder in self.paths for path in topic_files(folder, topic)), *extra_files)
        if (topic, paths) not in self._outputs:
            erased = (_TIME.fill_null(0) <= pl.col("erased_until")).fill_null(False)
            self._outputs[topic, paths] = (
                scan_outputs(topic, paths)
                .join(self.audit.erasures.lazy(), on="applicant_id", how="left", maintain_order="left")
                .filter(~erased)
                .drop("erased_until")
            )
        return self._cut(self._outputs[topic, paths])

    def _cut(self, table: pl.LazyFrame) -> pl.LazyFrame:
        return table if self.before_ms == NEVER else table.filter(pl.col("time") < self.before_ms)
