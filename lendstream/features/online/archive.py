"""The older events of a busy entity: blocks of entries under a tree of summaries.

Blocks are filed in order of arrival and never split, so adding one writes a bounded number of bytes. A read opens
only the spans that a window's edge cuts through. An applicant's event ids also get a key each, which holds the
times of the entries with that id, so that a repeat is found without a search.
"""

from bisect import bisect_right
from collections.abc import Callable, Iterator
from itertools import chain
from typing import NamedTuple

import msgspec

from lendstream.features.online.rows import Entry, OwnEvents, encode, find_entry, join_entries, split_entries
from lendstream.features.online.window_reader import Reader, Summary
from lendstream.store import Store

# One for the champion's features, one for the challenger's, and one for those that entries are written for.
_SUMMARIES_PER_SPAN = 3
_EXPIRY_STEP_ENTRIES = 4096
# State format 1 stored this under an event id's key, in place of the entry's time.
_TIME_UNKNOWN = b"1"


class Span(NamedTuple):
    """A block of entries at level 0; above that, a list of spans."""

    number: int
    level: int
    oldest_ms: int
    newest_ms: int
    entries: int


_decode_spans = msgspec.msgpack.Decoder(list[Span]).decode
_decode_times = msgspec.msgpack.Decoder(list[int | None]).decode
_decode_summaries = msgspec.msgpack.Decoder(list[tuple[bytes, Summary]]).decode


def repeat_key(prefix: bytes, event_id: str) -> bytes:
    return prefix + b"i" + event_id.encode()


class Archive:
    """One entity's archive, opened for one operation. `roots` are its top spans, oldest first."""

    def __init__(self, prefix: bytes, store: Store, reader: Reader, *, finds_repeats: bool) -> None:
        self._prefix, self._store, self._reader, self._finds_repeats = prefix, store, reader, finds_repeats
        stored = store.get(prefix + b"r")
        self.roots = _decode_spans(stored) if stored else []

    def add(self, block: bytes, count: int, fan_out: int) -> None:
        entries = split_entries(block, count)
        for entry in entries if self._finds_repeats else ():
            self._index(entry)
        number = self.roots[-1].number + 1 if self.roots else 0
        self.roots.append(self._write_block(number, block, entries))
        while len(self.roots) >= fan_out and self.roots[-fan_out].level == self.roots[-1].level:
            self.roots[-fan_out:] = [self._write_branch(self.roots[-1].number + 1, self.roots[-fan_out:])]
        if self._reader.windows_ms:
            self._summary(self.roots[-1])
        self._save_roots()

    def find(self, wanted: Entry) -> Entry | None:
        """The archived entry with the same topic and event id, if there is one."""
        for time_ms in self._times_of(wanted.event_id):
            # An entry whose time is unknown is most likely the same event again.
            likely = self._blocks(self.roots, wanted.time_ms if time_ms is None else time_ms)
            for span in chain(likely, self._blocks(self.roots) if time_ms is None else ()):
                if found := find_entry(self._body(span), span.entries, wanted.topic, wanted.event_id):
                    return found
        return None

    def parts(self, time_ms: int, without: OwnEvents | None) -> Iterator[tuple[int, Summary]]:
        """Covers every window that ends at `time_ms`, each entry once. Each part comes with its oldest time."""
        edges_ms = [time_ms - window_ms for window_ms in reversed(self._reader.windows_ms)] + [time_ms]
        pending = self.roots[::-1]
        while pending:
            span = pending.pop()
            if span.newest_ms < edges_ms[0] or span.oldest_ms >= time_ms:
                continue
            if without is not None and span.newest_ms >= without.since_ms:
                if span.level:
                    pending += self._children(span)[::-1]
                    continue
                if (others := without.others(self._body(span), span.entries)) is not None:
                    yield span.oldest_ms, Summary(join_entries(others), len(others))
                    continue
            if bisect_right(edges_ms, span.oldest_ms) == bisect_right(edges_ms, span.newest_ms):
                summary = self._summary(span)
                if span.newest_ms < time_ms - summary.unserved_ms:
                    yield span.oldest_ms, summary
                    continue
            if span.level:
                pending += self._children(span)[::-1]
            else:
                yield span.oldest_ms, Summary(self._body(span), span.entries)

    def entries(self) -> Iterator[Entry]:
        for span in self._blocks(self.roots):
            yield from split_entries(self._body(span), span.entries)

    def remove(self, is_removed: Callable[[Entry], bool], before_ms: int, containing: bytes) -> None:
        """Deletes the entries that `is_removed` picks. Opens only blocks from before `before_ms` with those bytes."""

        def prune(spans: list[Span]) -> list[Span]:
            pruned = [prune_one(span) if span.oldest_ms < before_ms else span for span in spans]
            return [span for span in pruned if span]

        def prune_one(span: Span) -> Span | None:
            if span.level:
                children = prune(self._children(span))
                if sum(child.entries for child in children) == span.entries:
                    return span
                self._forget(span)
                return self._write_branch(span.number, children) if children else None
            body, kept = self._body(span), []
            if containing not in body:
                return span
            for entry in split_entries(body, span.entries):
                if not is_removed(entry):
                    kept.append(entry)
                elif self._finds_repeats:
                    self._unindex(entry)
            if len(kept) == span.entries:
                return span
            self._forget(span)
            return self._write_block(span.number, join_entries(kept), kept) if kept else None

        if (roots := prune(self.roots)) != self.roots:
            self.roots = roots
            self._save_roots()

    def next_to_expire(self) -> Span:
        """The span that ends first, among those small enough to delete in one go."""
        span = min(self.roots, key=lambda span: span.newest_ms)
        while span.level and span.entries > _EXPIRY_STEP_ENTRIES:
            span = min(self._children(span), key=lambda span: span.newest_ms)
        return span

    def _blocks(self, spans: list[Span], time_ms: int | None = None) -> Iterator[Span]:
        """The blocks under these spans, or only those that may hold an entry of that time."""
        for span in spans:
            if time_ms is None or span.oldest_ms <= time_ms <= span.newest_ms:
                yield from self._blocks(self._children(span), time_ms) if span.level else [span]

    def _times_of(self, event_id: str) -> list[int | None]:
        stored = self._store.get(repeat_key(self._prefix, event_id))
        return [] if stored is None else [None] if stored == _TIME_UNKNOWN else _decode_times(stored)

    def _index(self, entry: Entry) -> None:
        times_ms = [*self._times_of(entry.event_id), entry.time_ms]
        self._store.put(repeat_key(self._prefix, entry.event_id), encode(times_ms))

    def _unindex(self, entry: Entry) -> None:
        key, times_ms = repeat_key(self._prefix, entry.event_id), self._times_of(entry.event_id)
        times_ms.remove(entry.time_ms if entry.time_ms in times_ms else None)
        self._store.put(key, encode(times_ms)) if times_ms else self._store.delete(key)

    def _summary(self, span: Span) -> Summary:
        """The span's summary. It is computed and stored if the span has changed or the features are new."""
        stored = self._store.get(key := self._key(b"s", span.number))
        summaries = _decode_summaries(stored) if stored else []
        for fingerprint, summary in summaries:
            if fingerprint == self._reader.fingerprint:
                return summary
        if span.level:
            summary = self._reader.summarise([self._summary(child) for child in self._children(span)])
        else:
            summary = self._reader.summarise([Summary(self._body(span), span.entries)])
        self._store.put(key, encode([(self._reader.fingerprint, summary), *summaries][:_SUMMARIES_PER_SPAN]))
        return summary

    def _write_block(self, number: int, block: bytes, entries: list[Entry]) -> Span:
        self._store.put(self._key(b"b", number), block)
        times_ms = [entry.time_ms for entry in entries]
        return Span(number, 0, min(times_ms), max(times_ms), len(entries))

    def _write_branch(self, number: int, children: list[Span]) -> Span:
        self._store.put(self._key(b"b", number), encode(children))
        _, levels, oldest_ms, newest_ms, entries = zip(*children, strict=True)
        return Span(number, levels[0] + 1, min(oldest_ms), max(newest_ms), sum(entries))

    def _forget(self, span: Span) -> None:
        self._store.delete(self._key(b"b", span.number))
        self._store.delete(self._key(b"s", span.number))

    def _save_roots(self) -> None:
        if self.roots:
            self._store.put(self._prefix + b"r", encode(self.roots))
        else:
            self._store.delete(self._prefix + b"r")

    def _body(self, span: Span) -> bytes:
        body = self._store.get(self._key(b"b", span.number))
        if body is None:
            raise LookupError(f"the state lacks block {span.number} of the windows under {self._prefix!r}")
        return body

    def _children(self, span: Span) -> list[Span]:
        return _decode_spans(self._body(span))

    def _key(self, kind: bytes, number: int) -> bytes:
        return self._prefix + kind + number.to_bytes(5)
