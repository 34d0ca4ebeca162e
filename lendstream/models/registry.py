"""Finds bundles by their version, loads each one once, and packs them for transport."""

import io
import re
import threading
import time
import zipfile
import zlib
from collections.abc import Iterable, Set
from contextlib import suppress
from pathlib import Path

from lendstream._util.atomic_write import atomic_write
from lendstream.errors import UserError
from lendstream.models import manifest
from lendstream.models.bundle import Bundle

_ASK_AGAIN_AFTER_S = 30
_MAX_UNPACKED_BYTES = 2**30


class BundleRegistry:
    """The bundles that a process knows of.

    Each of `archives` is a folder that holds bundles under their versions, such as a recorded history's `bundles`.
    It need not exist yet. Each of `named` is a bundle or a folder of bundles that the user gave, and is checked now.
    """

    def __init__(
        self, bundles: Iterable[Bundle] = (), *, archives: Iterable[Path] = (), named: Iterable[Path] = ()
    ) -> None:
        self.loaded = {bundle.version: bundle for bundle in bundles}
        self._archives = list(archives)
        self._named = {manifest.verify(folder): folder for place in named for folder in _bundles_in(place)}
        self._missed_at: dict[str, float] = {}
        self._loading = threading.Lock()

    def get(self, version: str) -> Bundle:
        """Raises `UserError` if the bundle is not to be had."""
        if version not in self.loaded:
            with self._loading:
                self.loaded[version] = self.loaded.get(version) or self._load(checked_version(version))
        return self.loaded[version]

    def find(self, version: str) -> Bundle | None:
        """Like `get`, for a caller that can do without the bundle. A miss is remembered for half a minute."""
        if version not in self.loaded:
            now = time.monotonic()
            self._missed_at = {missed: at for missed, at in self._missed_at.items() if now - at < _ASK_AGAIN_AFTER_S}
            if version not in self._missed_at:
                with suppress(UserError):
                    return self.get(version)
                self._missed_at[version] = now
        return self.loaded.get(version)

    def keep_only(self, versions: Set[str]) -> None:
        """Frees the other bundles. One that is wanted again is loaded again."""
        for version in self.loaded.keys() - versions:
            del self.loaded[version]

    def _load(self, version: str) -> Bundle:
        if version in self._named:
            return Bundle.load(self._named[version])
        for archive in self._archives:
            if (archive / version).is_dir():
                return Bundle.load(archive / version)
        known = f" The bundles named are {', '.join(self._named)}." if self._named else ""
        raise UserError(f"bundle {version} is not in the history. Name it with --bundle.{known}")


def pack_bundle(bundle: Bundle) -> bytes:
    """The folder that the bundle was loaded from, as a zip file."""
    assert bundle.path
    packed, paths = io.BytesIO(), sorted(bundle.path.rglob("*"))
    if (size := sum(path.stat().st_size for path in paths)) > _MAX_UNPACKED_BYTES:
        raise UserError(f"{bundle.path} holds {size:,} bytes; a bundle may have at most {_MAX_UNPACKED_BYTES:,}.")
    with zipfile.ZipFile(packed, "w", zipfile.ZIP_DEFLATED, strict_timestamps=False) as archive:
        for path in paths:
            archive.write(path, path.relative_to(bundle.path))
    return packed.getvalue()


def unpack_bundle(version: str, packed: bytes, archive: Path) -> Bundle:
    """Puts the bundle in `archive/version`, if it is whole and is that version."""
    place = archive / checked_version(version)
    with atomic_write(place, overwrite=True, may_hold=[path.name for path in place.glob("*")]) as draft:
        try:
            with zipfile.ZipFile(io.BytesIO(packed)) as members:
                if sum(member.file_size for member in members.infolist()) > _MAX_UNPACKED_BYTES:
                    raise UserError(f"bundle {version} unpacks to over {_MAX_UNPACKED_BYTES:,} bytes")
                members.extractall(draft)
        except (zipfile.BadZipFile, zlib.error, EOFError) as error:
            raise UserError(f"bundle {version} is damaged on Kafka: {error}") from None
        if (found := manifest.verify(draft)) != version:
            raise UserError(f"what was published as bundle {version} is bundle {found}")
    return Bundle.load(place)


def checked_version(version: str) -> str:
    """Versions come from Kafka and become folder names, so anything else is refused."""
    if not re.fullmatch("[0-9a-f]{16}", version):
        raise UserError(f"{version!r:.80} is not a bundle's version")
    return version


def _bundles_in(place: Path) -> list[Path]:
    return [found.parent for found in place.glob(f"*/{manifest.MANIFEST}")] or [place]
