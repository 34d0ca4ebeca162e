"""What the window stores keep: the events and fields that a deployment's features read."""

from functools import lru_cache
from typing import NamedTuple

from lendstream.config.features import APPLICANT, FeatureSet, Velocity, decode_features, velocities
from lendstream.features.fields import EVENT
from lendstream.features.online.window_store import EXPIRY_SLACK_MS, WindowStore


class Input(NamedTuple):
    """A field of one topic's events, kept by one kind of entity. The field `EVENT` stands for the events themselves."""

    by: str
    topic: str
    field: str


def inputs_of(feature: Velocity) -> set[Input]:
    return {Input(feature.by, feature.on, field) for field in (EVENT, *feature.fields)}


class Recording:
    def __init__(self, feature_sets: tuple[str, ...]) -> None:
        features = {
            f"{index}:{name}": feature
            for index, definitions in enumerate(feature_sets)
            for name, feature in velocities(decode_features(definitions)).items()
        }
        shared = [feature for feature in features.values() if feature.by != APPLICANT]
        self.inputs = {each for feature in features.values() for each in inputs_of(feature)}
        self.own = WindowStore(dict(features), APPLICANT)
        self.others = {by: WindowStore(dict(features), by) for by in sorted({feature.by for feature in shared})}
        self.shared_topics = {feature.on for feature in shared}
        # For erasure, an applicant's own entries name the entities that hold their events, for as long as those do.
        self.own.keep_also((feature.on, feature.by) for feature in shared)
        self.window_ms = max((feature.window_ms for feature in features.values()), default=0)
        self.own_memory_ms = max([self.window_ms, *(feature.window_ms + EXPIRY_SLACK_MS for feature in shared)])

    def window_of(self, by: str) -> int:
        """How far back that kind of entity keeps events, apart from the allowance for lateness."""
        return self.others[by].longest_window_ms if by in self.others else self.window_ms

    def lacks(self, features: FeatureSet) -> list[str]:
        """The features that need a field, or a window, that is not kept."""
        return [
            name
            for name, feature in velocities(features).items()
            if not inputs_of(feature) <= self.inputs or feature.window_ms > self.window_of(feature.by)
        ]


recording_for = lru_cache(maxsize=8)(Recording)
