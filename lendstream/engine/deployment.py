"""The deployment: which bundles serve, under which policy, and whether contacts are paused.

Whoever changes it checks the change once, here, and writes the whole new record to every partition of the control
topic. Workers follow the record with the highest number, and refuse nothing.
"""

from functools import lru_cache
from typing import TYPE_CHECKING, Any, Self

import msgspec
from msgspec.structs import replace

from lendstream.config import ServingConfig
from lendstream.config.credit import ReasonSettings
from lendstream.config.features import FeatureSet, decode_features, encode_features
from lendstream.errors import UserError, suggest

# `pause` and the dispatcher use this record without the models' libraries, so those are imported only where needed.
if TYPE_CHECKING:
    from lendstream.engine.recording import Recording
    from lendstream.models.bundle import Bundle

_PAUSES_KEPT = 32


class BundleRef(msgspec.Struct, frozen=True):
    """A bundle's version, with its features as JSON, so that the state can keep their inputs without loading it."""

    version: str
    definitions: str

    @classmethod
    def of(cls, bundle: "Bundle") -> Self:
        return cls(bundle.version, encode_features(bundle.features))

    @property
    def features(self) -> FeatureSet:
        return decode_features(self.definitions)


class Pause(msgspec.Struct, frozen=True):
    """A stretch of wall time in which nobody is contacted. `until_ms` is None while it lasts."""

    from_ms: int
    until_ms: int | None = None


class PauseCommand(msgspec.Struct, frozen=True, tag_field="command", tag="pause"):
    """What `pause` and `resume` write to the control topic while there is no deployment. The first one follows it."""

    paused: bool


class Published(msgspec.Struct, frozen=True):
    """Where a bundle is on the `bundles` topic. The range is empty for one that was only ever on workers' disks."""

    version: str
    start_offset: int = 0
    stop_offset: int = 0


class Deployment(msgspec.Struct, frozen=True, kw_only=True):
    """Each method that makes a change returns a new record, or raises `UserError` if the change cannot work."""

    number: int = 1
    champion: BundleRef
    previous: BundleRef | None = None
    challenger: BundleRef | None = None
    # A `ServingConfig` as JSON.
    settings: str
    # The settings to go back to, if they were changed together with the champion.
    previous_settings: str | None = None
    pauses: tuple[Pause, ...] = ()
    # Every bundle that this prefix has ever had.
    published: tuple[Published, ...] = ()

    @classmethod
    def first(cls, bundle: "Bundle", config: ServingConfig) -> Self:
        _check_config(bundle, config)
        return cls(champion=BundleRef.of(bundle), settings=encode_settings(config))._checked()

    @property
    def config(self) -> ServingConfig:
        return decode_settings(self.settings)

    @property
    def recording(self) -> "Recording":
        """The state keeps the previous bundle's inputs too, so that a rollback finds its windows whole."""
        from lendstream.engine.recording import recording_for

        bundles = self.champion, self.previous, self.challenger
        return recording_for(tuple(dict.fromkeys(bundle.definitions for bundle in bundles if bundle)))

    @property
    def bundles_in_use(self) -> set[str]:
        """The versions that a worker must load."""
        return {bundle.version for bundle in (self.champion, self.challenger) if bundle}

    @property
    def bundles_named(self) -> set[str]:
        return {bundle.version for bundle in (self.champion, self.previous, self.challenger) if bundle}

    def offsets_of(self, version: str) -> range:
        """Where the bundle is on the `bundles` topic. Empty if it is not there."""
        found = next((each for each in self.published if each.version == version), Published(version))
        return range(found.start_offset, found.stop_offset)

    @property
    def paused(self) -> bool:
        return bool(self.pauses) and self.pauses[-1].until_ms is None

    def is_paused_at(self, time_ms: int) -> bool:
        """Whether contacts are paused now, or were at that time. A worker with a backlog judges past times."""
        return any(pause.until_ms is None or pause.from_ms <= time_ms < pause.until_ms for pause in self.pauses)

    def promote(
        self, bundle: "Bundle | None", config: ServingConfig | None, *, accept_incomplete: bool = False
    ) -> Self:
        """Changes the champion, the settings, or both. None leaves one as it is.

        With no bundle, the caller must `check_config` the settings against the champion.
        """
        champion = self.champion if bundle is None else BundleRef.of(bundle)
        settings = self.settings if config is None else encode_settings(config)
        if bundle and (champion != self.champion or settings != self.settings):
            _check_config(bundle, decode_settings(settings))
        if champion.version == self.champion.version:
            return self if settings == self.settings else self._next(settings=settings, previous_settings=None)
        if not accept_incomplete and (lacking := self.recording.lacks(champion.features)):
            raise UserError(
                f"bundle {champion.version} needs fields or history that the state does not hold, for: "
                f"{', '.join(lacking)}. Run it in shadow first, or backfill a new prefix with `replay --warm`, or pass "
                "--accept-incomplete to have applications referred until these features fill."
            )
        return self._next(
            champion=champion,
            previous=self.champion,
            challenger=self._challenger_besides(champion),
            settings=settings,
            previous_settings=None if settings == self.settings else self.settings,
        )

    def roll_back(self) -> Self:
        """Undoes the last change of champion. Doing it twice does not bring back the bundle that it removed."""
        if self.previous is None:
            raise UserError("no promotion is left to undo, so there is none to go back to")
        return self._next(
            champion=self.previous,
            previous=None,
            challenger=self._challenger_besides(self.previous),
            settings=self.previous_settings or self.settings,
            previous_settings=None,
        )

    def shadow(self, bundle: "Bundle | None") -> Self:
        """Also scores applications with a challenger, on its own topic. None stops that."""
        if bundle and bundle.version == self.champion.version:
            raise UserError(f"bundle {bundle.version} is already serving, so it cannot be the challenger")
        challenger = BundleRef.of(bundle) if bundle else None
        return self if challenger == self.challenger else self._next(challenger=challenger)

    def pause(self, now_ms: int) -> Self:
        return self if self.paused else self._next(pauses=(*self.pauses, Pause(now_ms))[-_PAUSES_KEPT:])

    def resume(self, now_ms: int) -> Self:
        if not self.paused:
            return self
        *earlier, last = self.pauses
        return self._next(pauses=(*earlier, Pause(last.from_ms, now_ms)))

    def with_published(self, bundle: Published) -> Self:
        others = (each for each in self.published if each.version != bundle.version)
        return self._next(published=(*others, bundle))

    def _challenger_besides(self, champion: BundleRef) -> BundleRef | None:
        return self.challenger if self.challenger and self.challenger.version != champion.version else None

    def _next(self, **changes: object) -> Self:
        return replace(self, number=self.number + 1, **changes)._checked()

    def _checked(self) -> Self:
        features = self.champion.features
        if unknown := sorted(self.config.policy.features_used() - features.keys()):
            raise UserError(
                f"the policy uses the feature {unknown[0]!r}, which bundle {self.champion.version} does not have. "
                f"{suggest(unknown[0], features)}"
            )
        return self


def _check_config(bundle: "Bundle", config: ServingConfig) -> None:
    from lendstream.engine.policy.checks import check_config

    check_config(bundle, config)


encode_deployment = msgspec.json.encode
_decode = msgspec.json.Decoder(Deployment).decode


def read_deployment(message: bytes | None) -> Deployment | None:
    """The deployment in a record of the control topic, or None if the record holds anything else."""
    try:
        return _decode(message or b"")
    except (ValueError, RecursionError):
        return None


def encode_settings(config: ServingConfig) -> str:
    sections: dict[str, Any] = dict.fromkeys(ServingConfig.model_fields, True)
    return config.model_dump_json(include=sections | {"credit": set(ReasonSettings.model_fields)})


decode_settings = lru_cache(maxsize=8)(ServingConfig.model_validate_json)
