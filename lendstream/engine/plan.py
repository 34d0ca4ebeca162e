"""A deployment made ready to run: its loaded bundles, its rules, and the features to read for them."""

import hashlib
from collections.abc import Mapping, Sequence
from functools import lru_cache

from lendstream.config.features import (
    APPLICANT,
    Velocity,
    decode_features,
    encode_features,
    velocities,
)
from lendstream.engine.deployment import Deployment
from lendstream.engine.policy.assessment import Assessor, Case
from lendstream.engine.policy.triggers import Triggers
from lendstream.engine.state.records import Pending
from lendstream.events.topics import APPLICATIONS, CREDIT_SCORES, SHADOW_SCORES
from lendstream.events.values import lookup
from lendstream.features.derived import Application, DerivedFeatures
from lendstream.features.fields import entity_key
from lendstream.features.online.window_store import WindowStore
from lendstream.models.bundle import Bundle


@lru_cache(maxsize=64)
def window_store_for(definitions: str, by: str) -> WindowStore:
    return WindowStore(decode_features(definitions), by)


class Scorer:
    """One bundle in its role. `prefix` sets its features apart, so that one read serves both roles."""

    def __init__(self, bundle: Bundle, assessor: Assessor, topic: str, prefix: str) -> None:
        self.bundle, self.assessor, self.topic, self._prefix = bundle, assessor, topic, prefix
        self.features = {prefix + name: feature for name, feature in velocities(bundle.features).items()}
        self._derived = DerivedFeatures(bundle.features)
        self._names_by: dict[str, set[str]] = {}
        for name, feature in self.features.items():
            self._names_by.setdefault(feature.by, set()).add(name)

    def cases(self, applications: Sequence[Pending]) -> list[Case]:
        """This bundle's share of each application's features, with its ratios and expressions."""
        codes, start = self.assessor.missing[APPLICATIONS], len(self._prefix)
        sources = [
            Application(
                codes.drop(pending.attributes) if codes else pending.attributes,
                pending.time_ms,
                {name[start:]: pending.values[name] for name in self.features} if start else pending.values,
            )
            for pending in applications
        ]
        return [
            Case(pending.attributes, features, self._incomplete(pending, source), pending.applicant_id)
            for pending, source, features in zip(applications, sources, self._derived.on_rows(sources), strict=True)
        ]

    def _incomplete(self, pending: Pending, source: Application) -> list[str]:
        """A feature by a device is null, and so complete, for an application that names none."""
        if not pending.incomplete:
            return []
        lacking: list[str] = []
        for by, names in self._names_by.items():
            own = names.intersection(pending.incomplete)
            if own and (by == APPLICANT or entity_key(lookup(source.attributes, by))):
                lacking += own
        return self._derived.incomplete([name[len(self._prefix) :] for name in lacking] if self._prefix else lacking)


class Plan:
    def __init__(self, deployment: Deployment, bundles: Mapping[str, Bundle]) -> None:
        config = deployment.config
        self.deployment, self.recording = deployment, deployment.recording
        self.settings, self.policy, self.policy_version = config.engine, config.policy, config.policy_version
        champion = bundles[deployment.champion.version]
        self.champion = Scorer(champion, Assessor(champion, config), CREDIT_SCORES, "")
        self.triggers = Triggers(champion, config, self.champion.assessor)
        self.scorers = [self.champion]
        if deployment.challenger:
            challenger = bundles[deployment.challenger.version]
            self.scorers.append(Scorer(challenger, Assessor(challenger, config), SHADOW_SCORES, "\0"))
        # By topic. They are dropped before an event reaches any window.
        self.missing_codes = {topic: codes for topic, codes in self.champion.assessor.missing.items() if codes}

        self.features: dict[str, Velocity] = {}
        for scorer in self.scorers:
            self.features |= scorer.features
        # By kind of entity: its features, and the same as the JSON that a query carries.
        self.features_by = {
            by: {name: feature for name, feature in self.features.items() if feature.by == by}
            for by in sorted({APPLICANT, *(feature.by for feature in self.features.values())})
        }
        self.definitions_by = {by: encode_features(dict(features)) for by, features in self.features_by.items()}
        self.own_windows = window_store_for(self.definitions_by[APPLICANT], APPLICANT)
        # Answers to the queries of a plan with other features are of no use.
        self.key = hashlib.sha256(encode_features(dict(self.features)).encode()).hexdigest()[:12]
