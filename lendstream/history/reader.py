"""Opens a history: a folder of past events."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Protocol, Self

import polars as pl

from lendstream._util.progress import notice
from lendstream.events import topics
from lendstream.events.values import Codes, merge_codes
from lendstream.history.audit import Audit
from lendstream.history.columns import Kind, attribute_column, attributes_among, without_codes
from lendstream.history.folder import read_manifest, topic_files
from lendstream.history.outputs import scan_outputs
from lendstream.times import DAY_MS, NEVER, format_time, now_ms, to_ms

# Histories that are further apart than this may have missed outcomes in between.
_LONGEST_GAP_MS = DAY_MS
_FIRST_ROWS = 50_000
_TIME = pl.col("time")


class EventSource(Protocol):
    """All that labels need, so that the monitor can apply the same rules to live events."""

    def scan(self, topic: str) -> pl.LazyFrame: ...
    def outputs(self, topic: str) -> pl.LazyFrame: ...
    def watched_until(self, time_ms: pl.Expr) -> pl.Expr: ...


@dataclass(frozen=True)
class History:
    paths: tuple[Path, ...]
    audit: Audit
    # The stretches of time that are covered without a gap, in order.
    spans: tuple[tuple[int, int], ...]
    # The values that stand for "no value". `scan` gives null for them.
    missing: Codes = field(default_factory=dict)
    # Whether nothing happened before the first event.
    whole_from_start: bool = False
    before_ms: int = NEVER
    _outputs: dict[tuple[str, tuple[Path, ...]], pl.LazyFrame] = field(default_factory=dict, repr=False)
    _attributes: dict[str, dict[str, set[Kind]]] = field(default_factory=dict, init=False, repr=False)

    @classmethod
    def open(cls, *folders: Path | str, tell: Callable[[str], None] = notice) -> Self:
        """Reads one history, or several as one, and tells what it leaves out."""
        manifests = {Path(folder): read_manifest(Path(folder)) for folder in folders}
        audit = Audit(list(manifests))
        spans: list[tuple[int, int]] = []
        for folder, (start_ms, end_ms) in sorted(audit.spans.items(), key=lambda item: item[1]):
            if stated := manifests[folder].complete_until:
                end_ms = min(to_ms(stated), now_ms())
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
        """Until when nothing that followed that time can have been missed."""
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

    def scan(self, topic: str) -> pl.LazyFrame:
        """The events that the engine would keep, in any order, with a column for each kind of each attribute.

        Applications have a row for each `revision`. One that was sent again unchanged has no second row.
        """
        events = self.audit.kept(topic)
        if topic == topics.APPLICATIONS:
            events = events.with_columns(self.audit.revision)
        return self._cut(without_codes(events.drop("row"), self.missing.get(topic, {})))

    def attributes(self, topic: str) -> dict[str, set[Kind]]:
        """The kinds of value that each attribute takes, by name."""
        if topic not in self._attributes:
            events = self.scan(topic)
            columns = {attribute_column(*key): key for key in attributes_among(events.collect_schema())}
            # Most attributes show in the first rows. Only the others are looked for further.
            unseen = _empty_columns(events, _empty_columns(events.head(_FIRST_ROWS), list(columns)))
            found: dict[str, set[Kind]] = {}
            for kind, name in (key for column, key in columns.items() if column not in unseen):
                found.setdefault(name, set()).add(kind)
            self._attributes[topic] = dict(sorted(found.items()))
        return self._attributes[topic]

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


def _empty_columns(table: pl.LazyFrame, names: list[str]) -> list[str]:
    counts = table.select(pl.col(name).count() for name in names).collect()
    return [column.name for column in counts if not column.item()]
