"""Since when a partition's tapes hold what each feature needs."""

from collections.abc import Collection, Sequence

from lendstream.config.features import FeatureSet, Velocity
from lendstream.engine.arrivals import LIVE, Arrival
from lendstream.engine.plan import Need, Recording, needs_of
from lendstream.engine.progress import Progress
from lendstream.events.topics import ACTIVITY, APPLICATIONS
from lendstream.times import NEVER

# Needs that have been recorded from the state's start are left out.
LateStarts = list[tuple[Need, int]]


def late_starts_after(change: tuple[Recording, Recording], earlier: LateStarts, clock_ms: int) -> LateStarts:
    """A new field is held from now on, and a longer window only as far back as the shorter one reached."""
    old, new = change
    if clock_ms == -NEVER:
        return []
    starts = dict(earlier)
    for need in new.needs:
        if need not in old.needs:
            starts[need] = clock_ms
        elif new.windows_ms[need[0]] > old.windows_ms[need[0]]:
            starts[need] = max(starts.get(need, -NEVER), clock_ms - old.windows_ms[need[0]])
    return sorted((need, start_ms) for need, start_ms in starts.items() if need in new.needs)


def unrecorded(features: FeatureSet, recording: Recording) -> list[str]:
    """The features that need a field, or a window, that the tapes do not keep."""
    return [
        name
        for name, (window_ms, needs) in needs_of(features).items()
        if not needs <= recording.needs or any(window_ms > recording.windows_ms[by] for by, _, _ in needs)
    ]


def note_first_live(progress: Progress, arrivals: Sequence[Arrival], max_gap_ms: int) -> None:
    """Coverage starts at the first live event, unless a replay had come close to it.

    Outcomes and consents are often dated long before they are sent, so they do not count.
    """
    for time_ms, _, topic, _, _, mode, _, _ in arrivals:
        if mode == LIVE and topic in (ACTIVITY, APPLICATIONS):
            progress.has_live_events = True
            # A quiet partition's first event may come long after the replay, with nothing missed.
            gap_end_ms = min(time_ms, progress.last_mark_at_ms)
            if progress.covered_from_ms == NEVER:
                progress.covered_from_ms = time_ms
            elif gap_end_ms - progress.last_mark_ms > max_gap_ms:
                progress.covered_from_ms = gap_end_ms
            return


class Coverage:
    def __init__(self, features: FeatureSet, late_starts: LateStarts) -> None:
        starts = dict(late_starts)
        self._features = features
        self._windows = {
            name: (window_ms, max(starts.get(need, -NEVER) for need in needs))
            for name, (window_ms, needs) in needs_of(features).items()
        }
        self._longest_ms = max((window_ms for window_ms, _ in self._windows.values()), default=0)
        self._latest_start_ms = max(starts.values(), default=-NEVER)

    def incomplete(self, time_ms: int, covered_from_ms: int, unanswered: Collection[str]) -> list[str]:
        """`unanswered` are the entities whose features did not come in time."""
        if not unanswered and time_ms - self._longest_ms >= max(covered_from_ms, self._latest_start_ms):
            return []
        return [name for name in self._features if self._lacks(name, time_ms, covered_from_ms, unanswered)]

    def _lacks(self, name: str, time_ms: int, covered_from_ms: int, unanswered: Collection[str]) -> bool:
        feature = self._features[name]
        if not isinstance(feature, Velocity):
            return any(self._lacks(part, time_ms, covered_from_ms, unanswered) for part in feature.ratio)
        window_ms, start_ms = self._windows[name]
        return feature.by in unanswered or time_ms - window_ms < max(covered_from_ms, start_ms)
