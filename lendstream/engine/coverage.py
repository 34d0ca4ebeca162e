"""Coverage: the times for which the state has every event. A window that reaches outside them is incomplete."""

from collections.abc import Iterable, Mapping
from statistics import median_high

import msgspec
from msgspec import field

from lendstream.config.features import APPLICANT, Velocity
from lendstream.engine.messages import CoverageUpdate, LiveEvent
from lendstream.engine.recording import Input, Recording, inputs_of
from lendstream.engine.time.watermark import END_OF_TIME, START_OF_TIME
from lendstream.events.control import Span
from lendstream.events.inputs import MAX_AHEAD_MS
from lendstream.events.topics import ACTIVITY, APPLICANTS, APPLICATIONS, INPUT_TOPICS, OUTCOMES
from lendstream.times import MINUTE_MS

# A topic's live traffic starts at the median time of its first few events on any partition. So neither a wrongly dated
# event nor a lone test application can move that, and a quiet partition need not wait for events of its own.
FIRST_EVENTS = 5
_FEWEST_FIRST_EVENTS = 3
# Gaps between replays and live traffic are overlooked up to this share of a window.
_TOLERATED_GAP = 0.01
# Right after a replay, a topic with no events is taken to be quiet for this long, and not yet to lack its producer.
_QUIET_AFTER_REPLAY_MS = 15 * MINUTE_MS


class TopicCoverage(msgspec.Struct):
    # In order, and apart from one another.
    replayed: list[Span] = field(default_factory=list)
    after_replay: list[Span] = field(default_factory=list)
    first_live: list[LiveEvent] = field(default_factory=list)
    # Input that Kafka deleted unread: on this partition, and on any. An entity's events come from all of them.
    lost_here: list[Span] = field(default_factory=list)
    lost_anywhere: list[Span] = field(default_factory=list)

    @property
    def live_from_ms(self) -> int:
        if len(self.first_live) < _FEWEST_FIRST_EVENTS:
            return END_OF_TIME
        return median_high(event.time_ms for event in self.first_live)


class LateStart(msgspec.Struct, frozen=True):
    """An input that has been kept only from some time on, because no bundle read it before."""

    input: Input
    from_ms: int


class StoredCoverage(msgspec.Struct):
    topics: dict[str, TopicCoverage] = field(default_factory=lambda: {name: TopicCoverage() for name in INPUT_TOPICS})
    late_starts: list[LateStart] = field(default_factory=list)


class Coverage:
    """Keeps one partition's stored coverage up to date, and judges windows by it."""

    def __init__(self, stored: StoredCoverage) -> None:
        self.topics, self.late_starts = stored.topics, stored.late_starts
        # By topic, what replays and live traffic cover together. Worked out again after any change.
        self._covered: dict[str, list[Span]] | None = None
        self._has_holes = False

    @property
    def has_live_traffic(self) -> bool:
        return any(topic.first_live for topic in self.topics.values())

    def add_replayed(self, topic: str, covers: Iterable[Span], until_ms: int, arrived_ms: int) -> None:
        """Notes how far a replay has come, by a mark. That also makes good any loss within it."""
        known, self._covered = self.topics[topic], None
        done = [Span(span.from_ms, min(span.until_ms, until_ms)) for span in covers if span.from_ms <= until_ms]
        known.replayed = _union([*known.replayed, *done])
        known.after_replay = [Span(arrived_ms, arrived_ms + _QUIET_AFTER_REPLAY_MS)]
        known.lost_here, known.lost_anywhere = _outside(known.lost_here, done), _outside(known.lost_anywhere, done)

    def await_consents(self, covers: Iterable[Span], until_ms: int, now_ms: int) -> None:
        """Counts the rest of a warm replay as lost until it comes, since it may withdraw a consent."""
        known = self.topics[APPLICANTS]
        unfinished = [span for span in covers if until_ms < span.until_ms <= now_ms + MAX_AHEAD_MS]
        rest = [Span(max(span.from_ms, until_ms), span.until_ms) for span in unfinished]
        unknown = _outside(rest, _union([*known.replayed, Span(known.live_from_ms, END_OF_TIME)]))
        known.lost_here = _union([*known.lost_here, *unknown])

    def update(self, update: CoverageUpdate, partition: int) -> None:
        known, self._covered = self.topics[update.topic], None
        known.first_live = sorted([*known.first_live, *update.first_live])[:FIRST_EVENTS]
        if update.lost:
            known.lost_anywhere = _union([*known.lost_anywhere, update.lost])
            if update.lost_on in (partition, None):
                known.lost_here = _union([*known.lost_here, update.lost])

    def change_recording(self, old: Recording, new: Recording, clock_ms: int) -> None:
        """A new field is kept from now on, and a longer window only as far back as the shorter one reached."""
        starts = {start.input: start.from_ms for start in self.late_starts}
        for each in new.inputs:
            if each not in old.inputs:
                starts[each] = clock_ms
            elif new.window_of(each.by) > old.window_of(each.by):
                starts[each] = max(starts.get(each, START_OF_TIME), clock_ms - old.window_of(each.by))
        self.late_starts[:] = [LateStart(each, starts[each]) for each in sorted(starts.keys() & new.inputs)]
        self._covered = None

    def incomplete(self, features: Mapping[str, Velocity], time_ms: int) -> list[str]:
        """The features whose windows, ending at that time, the state does not hold whole."""
        if self._covered is None:
            self._covered = {
                name: _union([*topic.replayed, *topic.after_replay, Span(self._live_from_ms(name), END_OF_TIME)])
                for name, topic in self.topics.items()
            }
            self._has_holes = bool(self.late_starts) or any(
                topic.lost_here or topic.lost_anywhere for topic in self.topics.values()
            )
        names = []
        for name, feature in features.items():
            spans, from_ms = self._covered[feature.on], time_ms - feature.window_ms
            is_plainly_whole = spans[0].from_ms <= from_ms and time_ms <= spans[0].until_ms and not self._has_holes
            if from_ms < spans[0].from_ms or not (is_plainly_whole or self._covers(feature, spans, time_ms)):
                names.append(name)
        return names

    def _covers(self, feature: Velocity, spans: list[Span], time_ms: int) -> bool:
        known, window = self.topics[feature.on], Span(time_ms - feature.window_ms, time_ms)
        for span in known.lost_here if feature.by == APPLICANT else known.lost_anywhere:
            if _overlap_ms(window, span):
                return False
        for start in self.late_starts:
            if window.from_ms < start.from_ms and start.input in inputs_of(feature):
                return False
        gap_ms = feature.window_ms - sum([_overlap_ms(window, span) for span in spans])
        return gap_ms <= _TOLERATED_GAP * feature.window_ms

    def _live_from_ms(self, topic: str) -> int:
        from_ms = self.topics[topic].live_from_ms
        if topic != OUTCOMES:
            return from_ms
        # Outcomes are often dated long before they are sent, which shows nothing of what else happened then.
        return max(from_ms, min(self.topics[ACTIVITY].live_from_ms, self.topics[APPLICATIONS].live_from_ms))


def _overlap_ms(one: Span, other: Span) -> int:
    return max(0, min(one.until_ms, other.until_ms) - max(one.from_ms, other.from_ms))


def _union(spans: Iterable[Span]) -> list[Span]:
    merged: list[Span] = []
    for span in sorted(spans):
        if merged and span.from_ms <= merged[-1].until_ms:
            merged[-1] = Span(merged[-1].from_ms, max(merged[-1].until_ms, span.until_ms))
        else:
            merged.append(span)
    return merged


def _outside(spans: list[Span], others: list[Span]) -> list[Span]:
    """The spans that no single one of the others contains."""
    return [
        span
        for span in spans
        if not any(other.from_ms <= span.from_ms and span.until_ms <= other.until_ms for other in others)
    ]
