"""A tape holds one entity's recent events, in three tiers, so that an append writes little however many there are.

The head travels inside the engine's own record. When it fills, it is sealed as a chunk. Most tapes never get further;
on a busy one, the chunks are gathered into a block of the archive.
"""

from array import array
from collections.abc import Callable, Iterable, Sequence
from itertools import compress
from typing import Any, NamedTuple
from zlib import crc32

import msgspec

from lendstream.config.features import APPLICANT, FeatureSet, velocities
from lendstream.events.topics import INPUT_TOPICS
from lendstream.events.values import Scalar
from lendstream.features.archive import Archive, repeat_key
from lendstream.features.fields import EVENT, OWN_FIELDS, shorten
from lendstream.features.reading import Reader, Summary, View
from lendstream.features.rows import LABELS, Entry, encode, entry_writer, join_entries, split_entries
from lendstream.store import Store
from lendstream.times import DAY_MS, NEVER

__all__ = ["Sizes", "Tape", "Tapes", "View"]

Kept = frozenset[tuple[str, str]]
# An expired event may wait this long for later ones, so that a quiet tape is rewritten only a few times.
EXPIRY_SLACK_MS = 7 * DAY_MS
_CHUNK_SUFFIXES = [b"c" + number.to_bytes(1) for number in range(256)]


class Sizes(NamedTuple):
    head_bytes: int = 448
    block_bytes: int = 24_000
    block_entries: int = 384
    fan_out: int = 8
    most_distinct: int = 512


class Tape(msgspec.Struct, array_like=True, gc=False):
    head: bytes = b""
    # In the head and the chunks.
    entries: int = 0
    # Two bytes of a hash of each of their ids, in the same order. An id whose print is absent is not among them.
    prints: bytes = b""
    chunks: int = 0
    chunk_bytes: int = 0
    archived: bool = False


class Tapes:
    """Writes and reads the tapes of one kind of entity. A `key` names one tape in its store."""

    def __init__(self, features: FeatureSet, by: str, sizes: Sizes = Sizes()) -> None:  # noqa: B008
        self._features = {name: feature for name, feature in velocities(features).items() if feature.by == by}
        self._shared, self._sizes, self._head_bytes = by != APPLICANT, sizes, sizes.head_bytes
        self._reader = Reader(self._features, sizes.most_distinct)
        self.names = list(self._features)
        self.longest_window_ms = max(self._reader.windows_ms, default=0)
        self.kept: Kept = frozenset()
        self.keep_also(() if self._shared else [(topic, EVENT) for topic in OWN_FIELDS])
        self.keep_also(pair for name in self.names for pair in self.needs(name))
        if self.names:
            self._reader.load_kernels()

    def needs(self, name: str) -> Kept:
        feature = self._features[name]
        return frozenset((feature.on, field) for field in (EVENT, *feature.fields))

    def keep_also(self, kept: Iterable[tuple[str, str]]) -> None:
        fields = set(self.kept).union(kept)
        self._topics = {topic for topic, _ in fields}
        fields.update(label for label in LABELS.items() if label[0] in self._topics)
        if self._shared:
            # So that one person's rows can be erased.
            fields.update((topic, APPLICANT) for topic in self._topics)
        self.kept = frozenset(fields)
        # By topic, what makes an event's entry. An entry is self-contained, since it may travel through Kafka.
        self.writers = {
            topic: entry_writer(topic, [field for on, field in fields if on == topic]) for topic in INPUT_TOPICS
        }

    def wants(self, topic: str) -> bool:
        return not self._shared or topic in self._topics

    def append(self, tape: Tape, key: bytes, store: Store, event_id: str, entry: bytes) -> bool:
        """False, with nothing changed, for a repeat. Ids are an applicant's own, so a shared tape has no repeats."""
        if not self._shared:
            id_print = (crc32(event_id.encode()) & 0xFFFF).to_bytes(2)
            if tape.prints.find(id_print) >= 0 and _is_recent(tape, key, store, event_id):
                return False
            if tape.archived and store.get(repeat_key(_prefix(key), event_id)) is not None:
                return False
            tape.prints += id_print
        tape.entries += 1
        tape.head = head = tape.head + entry
        if len(head) > self._head_bytes:
            self._seal(tape, key, store)
        return True

    def view(self, tape: Tape, key: bytes, store: Store, time_ms: int) -> View:
        """What a read at `time_ms` sees now. Later appends, expiry and erasure do not change it."""
        if not self.names:
            return View(time_ms, [])
        parts = list(self._archive(key, store).parts(time_ms)) if tape.archived else []
        parts.append((time_ms, Summary(_recent(tape, key, store), tape.entries)))
        return View(time_ms, parts)

    def read(self, views: Sequence[View]) -> list[dict[str, Scalar | None]]:
        return [self._reader.read(view) if self.names else {} for view in views]

    def expire(self, tape: Tape, key: bytes, store: Store, before_ms: int) -> int | None:
        """Deletes the events before `before_ms`. Returns the time to expire next, or None if nothing is left."""
        recent = self._remove(tape, key, store, lambda entry: entry.time_ms < before_ms, before_ms)
        times_ms = [entry.time_ms for entry in recent]
        if tape.archived:
            archive = self._archive(key, store)
            oldest_ms = min(times_ms + [span.oldest_ms for span in archive.roots])
            return min(archive.next_to_expire().newest_ms, oldest_ms + EXPIRY_SLACK_MS)
        return min(max(times_ms), min(times_ms) + EXPIRY_SLACK_MS) if times_ms else None

    def erase(
        self, tape: Tape, key: bytes, store: Store, applicant_id: str | None = None, until_ms: int = NEVER
    ) -> None:
        """Deletes the events up to `until_ms`: all of them or, on a tape that people share, one applicant's."""
        person = shorten(applicant_id) if self._shared and applicant_id is not None else None
        if person is None and until_ms == NEVER:
            _clear_recent(tape, key, store)

        def doomed(entry: Entry) -> bool:
            return entry.time_ms <= until_ms and (person is None or entry.readable()["fields"][APPLICANT] == person)

        self._remove(tape, key, store, doomed, until_ms + 1, b"" if person is None else encode(person))

    def export(self, tape: Tape, key: bytes, store: Store) -> list[dict[str, Any]]:
        entries = _recent_entries(tape, key, store)
        if tape.archived:
            archive = self._archive(key, store)
            entries += archive.entries(archive.roots)
        return [entry.readable() for entry in sorted(entries, key=lambda entry: (entry.time_ms, entry.event_id))]

    def _seal(self, tape: Tape, key: bytes, store: Store) -> None:
        sealed_bytes = tape.chunk_bytes + len(tape.head)
        if sealed_bytes < self._sizes.block_bytes and tape.entries < self._sizes.block_entries:
            store.put(_prefix(key) + _CHUNK_SUFFIXES[tape.chunks], tape.head)
            tape.head, tape.chunks, tape.chunk_bytes = b"", tape.chunks + 1, sealed_bytes
        else:
            self._archive(key, store).add(_recent(tape, key, store), tape.entries, self._sizes.fan_out)
            _clear_recent(tape, key, store)
            tape.archived = True

    def _remove(
        self,
        tape: Tape,
        key: bytes,
        store: Store,
        doomed: Callable[[Entry], bool],
        before_ms: int,
        containing: bytes = b"",
    ) -> list[Entry]:
        """Returns what is left outside the archive."""
        if tape.archived:
            archive = self._archive(key, store)
            archive.remove(doomed, before_ms, containing)
            tape.archived = bool(archive.roots)
        entries = _recent_entries(tape, key, store)
        stays = [not doomed(entry) for entry in entries]
        kept = list(compress(entries, stays))
        if len(kept) < len(entries):
            prints = array("H", compress(array("H", tape.prints), stays)).tobytes()
            _clear_recent(tape, key, store)
            tape.head, tape.entries, tape.prints = join_entries(kept), len(kept), prints
            if len(tape.head) > self._head_bytes:
                self._seal(tape, key, store)
        return kept

    def _archive(self, key: bytes, store: Store) -> Archive:
        return Archive(_prefix(key), store, self._reader, finds_repeats=not self._shared)


def _prefix(key: bytes) -> bytes:
    return b"t" + len(key).to_bytes(2) + key


def _chunk_keys(tape: Tape, key: bytes) -> list[bytes]:
    prefix = _prefix(key)
    return [prefix + suffix for suffix in _CHUNK_SUFFIXES[: tape.chunks]]


def _recent(tape: Tape, key: bytes, store: Store) -> bytes:
    """The entries of the chunks and the head."""
    if not tape.chunks:
        return tape.head
    sealed = b"".join(filter(None, store.get_many(_chunk_keys(tape, key))))
    if len(sealed) != tape.chunk_bytes:
        raise LookupError(f"the state lacks a chunk of the tape {key!r}")
    return sealed + tape.head


def _recent_entries(tape: Tape, key: bytes, store: Store) -> list[Entry]:
    return split_entries(_recent(tape, key, store), tape.entries)


def _is_recent(tape: Tape, key: bytes, store: Store, event_id: str) -> bool:
    data = _recent(tape, key, store)
    return encode(event_id) in data and any(entry.event_id == event_id for entry in split_entries(data, tape.entries))


def _clear_recent(tape: Tape, key: bytes, store: Store) -> None:
    for chunk_key in _chunk_keys(tape, key):
        store.delete(chunk_key)
    tape.head, tape.entries, tape.prints, tape.chunks, tape.chunk_bytes = b"", 0, b"", 0, 0
