"""Bundles travel to the workers through a topic, so a promotion needs no shared disk and outlives any worker's."""

import io
import re
import zipfile
import zlib
from collections.abc import Iterable
from pathlib import Path

from lendstream._util.atomic_write import atomic_write
from lendstream.config.kafka import KafkaSettings
from lendstream.errors import UserError
from lendstream.events.topics import BUNDLES
from lendstream.models.bundle import Bundle
from lendstream.models.registry import BundleRegistry
from lendstream.streams.connecting import MAX_RECORD_BYTES
from lendstream.streams.publishing import Outgoing, open_publisher
from lendstream.streams.reading import Reader

_MAX_PACKED_BYTES = MAX_RECORD_BYTES - 2**16
_MAX_UNPACKED_BYTES = 2**30


class UnreachableError(Exception):
    """Kafka could not be read, which says nothing about the bundle."""


def publish_bundle(settings: KafkaSettings, folder: Path) -> Bundle:
    bundle, packed = Bundle.load(folder), io.BytesIO()
    with zipfile.ZipFile(packed, "w", zipfile.ZIP_DEFLATED, strict_timestamps=False) as archive:
        for path in sorted(folder.rglob("*")):
            archive.write(path, path.relative_to(folder))
    if packed.tell() > _MAX_PACKED_BYTES:
        raise UserError(
            f"{folder} packs to {packed.tell():,} bytes, and Kafka carries at most {_MAX_PACKED_BYTES:,}. "
            "Restart the workers one by one with it as their --bundle."
        )
    with open_publisher(settings) as publisher:
        publisher.put(Outgoing(BUNDLES, packed.getvalue(), bundle.version.encode()))
    return bundle


def unpack_bundle(version: str, packed: bytes, shelf: Path) -> Bundle:
    """Puts the bundle in `shelf/version`, if it is whole and is that version."""
    place = _place(shelf, version)
    with atomic_write(place, overwrite=True, may_hold=[path.name for path in place.glob("*")]) as draft:
        try:
            with zipfile.ZipFile(io.BytesIO(packed)) as archive:
                if sum(member.file_size for member in archive.infolist()) > _MAX_UNPACKED_BYTES:
                    raise UserError(f"bundle {version} unpacks to over {_MAX_UNPACKED_BYTES:,} bytes")
                archive.extractall(draft)
        except (zipfile.BadZipFile, zlib.error, EOFError) as error:
            raise UserError(f"bundle {version} is damaged on Kafka: {error}") from None
        if (found := Bundle.load(draft).version) != version:
            raise UserError(f"what was published as bundle {version} is bundle {found}")
    return Bundle.load(shelf / version)


def load_published(settings: KafkaSettings, shelf: Path, version: str) -> Bundle:
    """From `shelf` if it was fetched before and is still whole, or else from Kafka."""
    place = _place(shelf, version)
    try:
        return Bundle.load(place)
    except UserError:
        return unpack_bundle(version, _fetch(settings, version), shelf)


class KafkaBundleRegistry(BundleRegistry):
    """Also fetches the bundles that were deployed on this prefix, and keeps them in `folder`."""

    def __init__(self, settings: KafkaSettings, folder: Path, bundles: Iterable[Bundle] = ()) -> None:
        super().__init__(bundles, archives=[folder])
        self._settings = settings
        self._folder = folder

    def _load(self, version: str) -> Bundle:
        try:
            return load_published(self._settings, self._folder, version)
        except UnreachableError as error:
            raise UserError(f"could not fetch bundle {version}: {error}") from error


def _place(shelf: Path, version: str) -> Path:
    if not re.fullmatch("[0-9a-f]{16}", version):
        raise UserError(f"{version!r:.80} is not a bundle's version")
    return shelf / version


def _fetch(settings: KafkaSettings, version: str) -> bytes:
    packed = None
    try:
        with Reader(settings, [BUNDLES]) as reader:
            for batch in reader.read(reader.extents()):
                packed = next((record.value for record in reversed(batch) if record.key == version.encode()), packed)
    except UserError as error:
        raise UnreachableError(str(error)) from None
    if packed is None:
        raise UserError(f"bundle {version} was never published. Name its folder to `lendstream promote`.")
    return packed
