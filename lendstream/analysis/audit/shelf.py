"""Finds bundles by their version."""

from collections.abc import Sequence
from pathlib import Path

from lendstream.errors import UserError
from lendstream.events.topics import BUNDLES
from lendstream.models import manifest
from lendstream.models.bundle import Bundle


class Shelf:
    """Each of `places` is a bundle or a folder of bundles. Recorded histories hold those that were published."""

    def __init__(self, histories: Sequence[Path], places: Sequence[Path]) -> None:
        self._histories = histories
        folders = [found.parent for place in places for found in place.glob(f"*/{manifest.MANIFEST}")]
        folders += [place for place in places if not any(place.glob(f"*/{manifest.MANIFEST}"))]
        self._named = {manifest.verify(folder): folder for folder in folders}

    def bundle(self, version: str) -> Bundle:
        recorded = {folder.name: folder for history in self._histories for folder in (history / BUNDLES).glob("*")}
        if (folder := (recorded | self._named).get(version)) is None:
            known = f" The bundles named are {', '.join(self._named)}." if self._named else ""
            raise UserError(
                f"bundle {version} made the score, and is not in the history. Name it with --bundle.{known}"
            )
        return Bundle.load(folder)
