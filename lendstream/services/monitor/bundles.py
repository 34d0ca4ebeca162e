"""Finds the bundle that a score names, for the distributions that it was trained on."""

import time
from collections.abc import Callable
from contextlib import suppress

from lendstream.errors import UserError
from lendstream.models.bundle import Bundle
from lendstream.streams.bundles import UnreachableError

_ASK_AGAIN_AFTER_S = 30


class Bundles:
    """The given bundle, and those that `load` can fetch by their version."""

    def __init__(self, given: Bundle, load: Callable[[str], Bundle] | None = None) -> None:
        self.given = given
        self._load = load
        self._found = {given.version: given}
        self._asked_at: dict[str, float] = {}

    def get(self, version: str) -> Bundle | None:
        if version not in self._found and self._load:
            now = time.monotonic()
            self._asked_at = {name: at for name, at in self._asked_at.items() if now - at < _ASK_AGAIN_AFTER_S}
            if version not in self._asked_at:
                self._asked_at[version] = now
                with suppress(UserError, UnreachableError):
                    self._found[version] = self._load(version)
        return self._found.get(version)
