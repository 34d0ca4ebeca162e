"""Keeps each entity's recent events, in three tiers, so that an append writes little however many there are.

The head is part of the engine's own record of the entity. When it fills, it is sealed as a chunk. Most entities never
get further; for a busy one, the chunks are gathered into a block of the archive.
"""

from array import array
from collections.abc import Callable, Iterable, Sequence
from enum import Enum
from itertools import compress
from typing import Any, NamedTuple
from zlib import crc32

import msgspec

from lendstream.config.features import APPLICANT, FeatureSet, velocities
from lendstream.events.decoding import Event
from lendstream.events.topics import ACTIVITY, APPLICATIONS, INPUT_TOPICS, OUTCOMES
from lendstream.features.fields import APPLICATION, EVENT, LABELS, OWN_FIELDS, shorten
from lendstream.features.online.archive import Archive, repeat_key
from lendstream.features.online.rows import (
    Entry,
    OwnEvents,
    decode_entry,
    encode,
    entry_writer,
    find_entry,
    join_entries,
    split_entries,
)
from lendstream.features.online.window_reader import FeatureValues, Reader, Summary, View
from lendstream.store import Store
from lendstream.times import DAY_MS, NEVER

__all__ = ["EXPIRY_SLACK_MS", "Appended", "Entry", "OwnEvents", "Sizes", "View", "WindowState", "WindowStore"]

Kept = frozenset[tuple[str, str]]
# An expired event may wait this long for later ones, so that a quiet entity is rewritten only a few times.
EXPIRY_SLACK_MS = 7 * DAY_MS
_CHUNK_SUFFIXES = [b"c" + number.to_bytes(1) for number in range(256)]


class Appended(Enum):
    """What became of an entry. Only a new one is stored."""

    NEW = "new"
    # The topic and event id are known, with the same content.
    REPEAT = "repeat"
    # The topic and event id are known, with other content.
    CONFLICT = "conflict"


# A global is quicker to reach than a member, and every event needs this one.
_NEW = Appended.NEW


class Sizes(NamedTuple):
    """When one tier spills into the next."""

    head_bytes: int = 448
    block_bytes: int = 24_000
    block_entries: int = 384
    fan_out: int = 8
    most_distinct: int = 512


class WindowState(msgspec.Struct, array_like=True, gc=False):
    """One entity's newest entries, and where its others are. It is stored by position, so add fields last."""

    head: bytes = b""
    # In the head and the chunks.
    entries: int = 0
    # Two bytes of a hash of each of their ids, in the same order. An id whose hash is absent is not among them.
    id_hashes: bytes = b""
    chunks: int = 0
    chunk_bytes: int = 0
    archived: bool = False


class WindowStore:
    """Writes and reads the events of one kind of entity. A `key` names one entity in the store."""

    def __init__(self, features: FeatureSet, by: str, sizes: Sizes = Sizes()) -> None:  # noqa: B008
        self.features = {name: feature for name, feature in velocities(features).items() if feature.by == by}
        self._shared, self._sizes, self._head_bytes = by != APPLICANT, sizes, sizes.head_bytes
        self._reader = Reader(self.features, sizes.most_distinct)
        self.names = list(self.features)
        self._reads_applications = any(feature.on != ACTIVITY for feature in self.features.values())
        self.longest_window_ms = max(self._reader.windows_ms, default=0)
        self.kept: Kept = frozenset()
        self.keep_also(() if self._shared else [(topic, EVENT) for topic in OWN_FIELDS])
        self.keep_also(pair for name in self.names for pair in self.needs(name))
        if self.names:
            self._reader.load_kernels()
        self._when_empty = self._reader.read(View(0, [])) if self.names else FeatureValues()

    def needs(self, name: str) -> Kept:
        """The (topic, field) pairs that entries must hold for a feature."""
        feature = self.features[name]
        return frozenset((feature.on, field) for field in (EVENT, *feature.fields))

    def keep_also(self, kept: Iterable[tuple[str, str]]) -> None:
        """Adds (topic, field) pairs to what entries hold."""
        fields = set(self.kept).union(kept)
        self._topics = {topic for topic, _ in fields}
        fields.update(label for label in LABELS.items() if label[0] in self._topics)
        # So that an application's own events can be left out of its windows.
        fields.update((topic, APPLICATION) for topic in self._topics & {APPLICATIONS, OUTCOMES})
        # A shared store names the person, for erasure. An applicant's own compares repeats.
        fields.update([(topic, APPLICANT) for topic in self._topics] if self._shared else [(OUTCOMES, "period")])
        self.kept = frozenset(fields)

        def writer(topic: str, *, revision: bool = False) -> Callable[[Event], bytes]:
            names = [field for on, field in fields if on == topic]
            return entry_writer(topic, names, hashed=not self._shared and topic != ACTIVITY, revision=revision)

        # By topic, what makes an event's entry. An entry is self-contained, since it may travel through Kafka.
        self.writers = {topic: writer(topic) for topic in INPUT_TOPICS}
        # For a later or repeated version of an application. Its entry holds the event's id, but counts in no feature.
        self.revision_writer = writer(APPLICATIONS, revision=True)

    def wants(self, topic: str) -> bool:
        """Whether this kind of entity keeps a topic's events."""
        return not self._shared or topic in self._topics

    def append(self, state: WindowState, key: bytes, store: Store, event_id: str, entry: bytes) -> Appended:
        """Adds an entry, unless its topic and id are known. Ids are an applicant's own, so a shared store adds all."""
        if not self._shared:
            id_hash = (crc32(event_id.encode()) & 0xFFFF).to_bytes(2)
            may_be_known = state.id_hashes.find(id_hash) >= 0 or (
                state.archived and store.get(repeat_key(_prefix(key), event_id)) is not None
            )
            if may_be_known and (verdict := self._compare(state, key, store, decode_entry(entry))) is not _NEW:
                return verdict
            state.id_hashes += id_hash
        state.entries += 1
        state.head = head = state.head + entry
        if len(head) > self._head_bytes:
            self._seal(state, key, store)
        return _NEW

    def view(
        self, state: WindowState, key: bytes, store: Store, time_ms: int, without: OwnEvents | None = None
    ) -> View:
        """What a read at `time_ms` sees now. Later appends, expiry and erasure do not change it."""
        # The usual device or phone has had no event but the application that asks.
        is_lone = state.entries == 1 and not state.chunks and not state.archived
        if not self.names or (is_lone and decode_entry(state.head).time_ms >= time_ms):
            return View(time_ms, [])
        if without is not None and (without.since_ms >= time_ms or not self._reads_applications):
            without = None
        parts = list(self._archive(key, store).parts(time_ms, without)) if state.archived else []
        recent = Summary(_recent(state, key, store), state.entries)
        if without is not None and (others := without.others(recent.entries, recent.count)) is not None:
            recent = Summary(join_entries(others), len(others))
        parts.append((time_ms, recent))
        return View(time_ms, parts)

    def read(self, views: Sequence[View]) -> list[FeatureValues]:
        return [self._reader.read(view) if view.parts else FeatureValues(self._when_empty) for view in views]

    def expire(self, state: WindowState, key: bytes, store: Store, before_ms: int) -> int | None:
        """Deletes the events before `before_ms`. Returns the time to expire next, or None if nothing is left."""
        recent = self._remove(state, key, store, lambda entry: entry.time_ms < before_ms, before_ms)
        times_ms = [entry.time_ms for entry in recent]
        if state.archived:
            archive = self._archive(key, store)
            oldest_ms = min(times_ms + [span.oldest_ms for span in archive.roots])
            return min(archive.next_to_expire().newest_ms, oldest_ms + EXPIRY_SLACK_MS)
        return min(max(times_ms), min(times_ms) + EXPIRY_SLACK_MS) if times_ms else None

    def erase(
        self, state: WindowState, key: bytes, store: Store, applicant_id: str | None = None, until_ms: int = NEVER
    ) -> None:
        """Deletes the events up to `until_ms`: all of them or, for an entity that people share, one applicant's."""
        person = shorten(applicant_id) if self._shared and applicant_id is not None else None
        if person is None and until_ms == NEVER:
            _clear_recent(state, key, store)

        def is_removed(entry: Entry) -> bool:
            return entry.time_ms <= until_ms and (person is None or entry.fields[APPLICANT] == person)

        self._remove(state, key, store, is_removed, until_ms + 1, b"" if person is None else encode(person))

    def entries(self, state: WindowState, key: bytes, store: Store) -> list[Entry]:
        """Every stored entry, by time and event id."""
        entries = _recent_entries(state, key, store)
        if state.archived:
            entries += self._archive(key, store).entries()
        return sorted(entries, key=lambda entry: (entry.time_ms, entry.event_id))

    def export(self, state: WindowState, key: bytes, store: Store) -> list[dict[str, Any]]:
        return [entry.readable() for entry in self.entries(state, key, store)]

    def _compare(self, state: WindowState, key: bytes, store: Store, entry: Entry) -> Appended:
        known = find_entry(_recent(state, key, store), state.entries, entry.topic, entry.event_id)
        if known is None and state.archived:
            known = self._archive(key, store).find(entry)
        if known is None:
            return Appended.NEW
        return Appended.REPEAT if known.agrees_with(entry) else Appended.CONFLICT

    def _seal(self, state: WindowState, key: bytes, store: Store) -> None:
        sealed_bytes = state.chunk_bytes + len(state.head)
        if sealed_bytes < self._sizes.block_bytes and state.entries < self._sizes.block_entries:
            store.put(_prefix(key) + _CHUNK_SUFFIXES[state.chunks], state.head)
            state.head, state.chunks, state.chunk_bytes = b"", state.chunks + 1, sealed_bytes
        else:
            self._archive(key, store).add(_recent(state, key, store), state.entries, self._sizes.fan_out)
            _clear_recent(state, key, store)
            state.archived = True

    def _remove(
        self,
        state: WindowState,
        key: bytes,
        store: Store,
        is_removed: Callable[[Entry], bool],
        before_ms: int,
        containing: bytes = b"",
    ) -> list[Entry]:
        """Deletes the entries that `is_removed` picks. Returns those that are left in the head and the chunks."""
        if state.archived:
            archive = self._archive(key, store)
            archive.remove(is_removed, before_ms, containing)
            state.archived = bool(archive.roots)
        entries = _recent_entries(state, key, store)
        stays = [not is_removed(entry) for entry in entries]
        kept = list(compress(entries, stays))
        if len(kept) < len(entries):
            id_hashes = array("H", compress(array("H", state.id_hashes), stays)).tobytes()
            _clear_recent(state, key, store)
            state.head, state.entries, state.id_hashes = join_entries(kept), len(kept), id_hashes
            if len(state.head) > self._head_bytes:
                self._seal(state, key, store)
        return kept

    def _archive(self, key: bytes, store: Store) -> Archive:
        return Archive(_prefix(key), store, self._reader, finds_repeats=not self._shared)


def owner_of(stored_key: bytes) -> bytes:
    """The key of the entity whose windows are stored under this key. Any other key is its own owner."""
    return stored_key[3 : 3 + int.from_bytes(stored_key[1:3])] if stored_key.startswith(b"t") else stored_key


def _prefix(key: bytes) -> bytes:
    return b"t" + len(key).to_bytes(2) + key


def _chunk_keys(state: WindowState, key: bytes) -> list[bytes]:
    prefix = _prefix(key)
    return [prefix + suffix for suffix in _CHUNK_SUFFIXES[: state.chunks]]


def _recent(state: WindowState, key: bytes, store: Store) -> bytes:
    """The entries of the chunks and the head."""
    if not state.chunks:
        return state.head
    sealed = b"".join(filter(None, store.get_many(_chunk_keys(state, key))))
    if len(sealed) != state.chunk_bytes:
        raise LookupError(f"the state lacks a chunk of the windows under {key!r}")
    return sealed + state.head


def _recent_entries(state: WindowState, key: bytes, store: Store) -> list[Entry]:
    return split_entries(_recent(state, key, store), state.entries)


def _clear_recent(state: WindowState, key: bytes, store: Store) -> None:
    for chunk_key in _chunk_keys(state, key):
        store.delete(chunk_key)
    state.head, state.entries, state.id_hashes, state.chunks, state.chunk_bytes = b"", 0, b"", 0, 0
