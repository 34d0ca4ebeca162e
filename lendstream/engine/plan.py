"""What a partition records, reads and scores with, given the bundles that it knows."""

import hashlib
from functools import lru_cache

from pydantic import TypeAdapter

from lendstream.config.features import APPLICANT, Feature, FeatureSet, velocities
from lendstream.events import AttributeValue
from lendstream.events.topics import ACTIVITY
from lendstream.features.online.window_store import EXPIRY_SLACK_MS, WindowStore
from lendstream.features.ratios import with_ratios
from lendstream.models.bundle import Bundle

# Sets the challenger's features apart, so that one read serves both bundles.
_CHALLENGER = "\0"

# An entity, a topic and a field; the empty field stands for the events themselves.
Need = tuple[str, str, str]

_FEATURE_SET = TypeAdapter(dict[str, Feature])


def encode_features(features: FeatureSet) -> bytes:
    return _FEATURE_SET.dump_json(features)


@lru_cache(maxsize=64)
def decode_features(definitions: bytes) -> FeatureSet:
    return _FEATURE_SET.validate_json(definitions)


@lru_cache(maxsize=64)
def tapes_for(definitions: bytes, by: str) -> WindowStore:
    return WindowStore(decode_features(definitions), by)


def _prefixed(features: FeatureSet, prefix: str) -> FeatureSet:
    return {prefix + name: feature for name, feature in velocities(features).items()}


def needs_of(features: FeatureSet) -> dict[str, tuple[int, set[Need]]]:
    """Each velocity feature's window, and what the tapes must hold for it."""
    return {
        name: (feature.window_ms, {(feature.by, feature.on, field) for field in ("", *feature.fields)})
        for name, feature in velocities(features).items()
    }


class Recording:
    """What the tapes keep: enough for the serving bundle, the one before it and the challenger."""

    def __init__(self, feature_sets: tuple[bytes, ...]) -> None:
        features: FeatureSet = {}
        for index, definitions in enumerate(feature_sets):
            features |= _prefixed(decode_features(definitions), f"{index}:")
        entities = {feature.by for feature in velocities(features).values()} - {APPLICANT}
        self.own = WindowStore(features, APPLICANT)
        self.others = {by: WindowStore(features, by) for by in sorted(entities)}
        self.shares_activity = any(tapes.wants(ACTIVITY) for tapes in self.others.values())
        # An applicant's tape names the other entities that hold their rows, for as long as those do, for erasure.
        self.own.keep_also(
            frozenset((feature.on, feature.by) for feature in velocities(features).values() if feature.by != APPLICANT)
        )
        self.window_ms = max((feature.window_ms for feature in velocities(features).values()), default=0)
        self.windows_ms = {by: tapes.longest_window_ms for by, tapes in self.others.items()} | {
            APPLICANT: self.window_ms
        }
        self.own_memory_ms = max(
            [self.window_ms, *(tapes.longest_window_ms + EXPIRY_SLACK_MS for tapes in self.others.values())]
        )
        self.needs = {need for _, needs in needs_of(features).values() for need in needs}


recording_for = lru_cache(maxsize=8)(Recording)


class Plan:
    def __init__(self, bundle: Bundle, challenger: Bundle | None) -> None:
        self.bundle, self.challenger = bundle, challenger
        features = velocities(
            _prefixed(bundle.features, "") | _prefixed(challenger.features if challenger else {}, _CHALLENGER)
        )
        definitions = encode_features(dict(features))
        self.key = hashlib.sha256(definitions).hexdigest()[:12]
        self.own = tapes_for(definitions, APPLICANT)
        self.queries = {
            by: encode_features({name: feature for name, feature in features.items() if feature.by == by})
            for by in sorted({feature.by for feature in features.values()} - {APPLICANT})
        }
        self.names_by = {by: list(decode_features(definitions)) for by, definitions in self.queries.items()}

    def features_of(self, bundle: Bundle, values: dict[str, AttributeValue]) -> dict[str, AttributeValue]:
        if bundle is not self.bundle:
            values = {name: values[_CHALLENGER + name] for name in velocities(bundle.features)}
        return with_ratios(bundle.features, values)
