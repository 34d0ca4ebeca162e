"""Which bundles a partition serves with, and whether it is paused. Operators' commands change this."""

from collections.abc import Callable

import msgspec

from lendstream.config.policy import Policy
from lendstream.engine import keys
from lendstream.engine.coverage import Coverage, LateStarts, late_starts_after, unrecorded
from lendstream.engine.plan import Plan, Recording, encode_features, recording_for
from lendstream.engine.table import encode
from lendstream.errors import UserError
from lendstream.events.control import Command, Pause, Promote, Rollback
from lendstream.models.bundle import Bundle
from lendstream.store import Store
from lendstream.times import NEVER


class Seat(msgspec.Struct, array_like=True):
    version: str
    definitions: bytes


class StoredRoster(msgspec.Struct, array_like=True):
    # The bundle that the workers were started with. Starting them with another one is a promotion too.
    launched: str
    serving: Seat
    previous: Seat | None = None
    challenger: Seat | None = None
    paused: bool = False
    late_starts: LateStarts = msgspec.field(default_factory=list)

    def recording(self) -> Recording:
        seats = self.serving, self.previous, self.challenger
        return recording_for(tuple(dict.fromkeys(seat.definitions for seat in seats if seat)))


class Catalogue:
    """The bundles that an engine has loaded, shared by its partitions so that their model calls can be too."""

    def __init__(self, launched: Bundle, policy: Policy, load_bundle: Callable[[str], Bundle] | None) -> None:
        self.launched, self._policy, self._load_bundle = launched, policy, load_bundle
        self._bundles = {launched.version: launched}
        self._plans: dict[tuple[str, str | None], Plan] = {}

    def bundle(self, version: str) -> Bundle:
        if version not in self._bundles:
            if self._load_bundle is None:
                raise UserError(f"bundle {version} is not available to this worker")
            self._bundles[version] = self._load_bundle(version)
        return self._bundles[version]

    def plan(self, serving: str, challenger: str | None) -> Plan:
        if (serving, challenger) not in self._plans:
            bundle = self.bundle(serving)
            if unknown := sorted(self._policy.features_used() - bundle.features.keys()):
                raise UserError(
                    f"the policy uses the feature {unknown[0]!r}, which bundle {serving} does not have. "
                    f"It has: {', '.join(bundle.features) or 'none'}."
                )
            self._plans[serving, challenger] = Plan(bundle, self.bundle(challenger) if challenger else None)
        return self._plans[serving, challenger]


class Roster:
    def __init__(self, store: Store, catalogue: Catalogue, clock_ms: int, accept_incomplete: bool) -> None:
        self._store, self._catalogue = store, catalogue
        launched = catalogue.launched
        self._saved = store.get(keys.ROSTER)
        first = StoredRoster(launched.version, _seat(launched))
        self._stored = msgspec.msgpack.decode(self._saved, type=StoredRoster) if self._saved else first
        wanted = self._stored
        if wanted.launched != launched.version:
            wanted = self._serving(launched, accept_incomplete or clock_ms == -NEVER)
            wanted = msgspec.structs.replace(wanted, launched=launched.version)
        self._adopt(wanted, clock_ms)

    def obey(self, command: Command, clock_ms: int) -> None:
        """Raises `UserError`, and changes nothing, if the command cannot be followed."""
        stored, replace = self._stored, msgspec.structs.replace
        if isinstance(command, Pause):
            wanted = replace(stored, paused=command.paused)
        elif isinstance(command, Promote):
            wanted = self._serving(self._catalogue.bundle(command.bundle), command.accept_incomplete)
        elif isinstance(command, Rollback):
            if stored.previous is None:
                raise UserError("no promotion is left to undo, so there is none to go back to")
            earlier = self._serving(self._catalogue.bundle(stored.previous.version), accept_incomplete=False)
            # A rollback that is sent twice must not bring back the bundle that it removed.
            wanted = replace(earlier, previous=None)
        else:
            if command.bundle == stored.serving.version:
                raise UserError(f"bundle {command.bundle} is already serving, so it cannot be the challenger")
            wanted = replace(
                stored, challenger=_seat(self._catalogue.bundle(command.bundle)) if command.bundle else None
            )
        self._adopt(wanted, clock_ms)

    def save(self) -> None:
        if self._encoded != self._saved:
            self._store.put(keys.ROSTER, self._encoded)
            self._saved = self._encoded

    def _serving(self, bundle: Bundle, accept_incomplete: bool) -> StoredRoster:
        stored, seat = self._stored, _seat(bundle)
        if seat == stored.serving:
            return stored
        if not accept_incomplete and (lacking := unrecorded(bundle.features, stored.recording())):
            raise UserError(
                f"bundle {bundle.version} needs fields or history that the state does not hold, for: "
                f"{', '.join(lacking)}. Run it in shadow first, or backfill a new prefix with `replay --warm`, or pass "
                "--accept-incomplete to have scores name these features in `incomplete_features` until they fill."
            )
        challenger = None if stored.challenger == seat else stored.challenger
        return msgspec.structs.replace(stored, serving=seat, previous=stored.serving, challenger=challenger)

    def _adopt(self, wanted: StoredRoster, clock_ms: int) -> None:
        self.plan = self._catalogue.plan(
            wanted.serving.version, wanted.challenger.version if wanted.challenger else None
        )
        self.recording = wanted.recording()
        starts = late_starts_after((self._stored.recording(), self.recording), wanted.late_starts, clock_ms)
        self._stored = msgspec.structs.replace(wanted, late_starts=starts)
        self._encoded = encode(self._stored)
        self.paused = wanted.paused
        bundles = filter(None, (self.plan.bundle, self.plan.challenger))
        self.coverage = {bundle.version: Coverage(bundle.features, starts) for bundle in bundles}


def _seat(bundle: Bundle) -> Seat:
    return Seat(bundle.version, encode_features(bundle.features))
