"""Fetches bundles from Kafka, so that a promotion needs no shared disk and outlives any worker's."""

import tempfile
from collections.abc import Iterable
from contextlib import suppress
from functools import partial
from pathlib import Path

from lendstream.config.kafka import KafkaSettings
from lendstream.errors import UserError
from lendstream.events.topics import BUNDLES, CONTROL
from lendstream.models.bundle import Bundle
from lendstream.models.registry import BundleRegistry, unpack_bundle
from lendstream.streams.deployments import BUNDLE_LOG, read_control
from lendstream.streams.wire.cluster import Cluster, run_on_cluster
from lendstream.streams.wire.fetch import read_range


class KafkaBundleRegistry(BundleRegistry):
    """Also fetches the bundles that were deployed on this prefix, and keeps them in `folder`.

    A fetch blocks, so call it off any event loop. It raises `KafkaUnavailableError` if trying again may work.
    """

    def __init__(self, settings: KafkaSettings, folder: Path, bundles: Iterable[Bundle] = ()) -> None:
        super().__init__(bundles, archives=[folder])
        self._settings = settings
        self._folder = folder

    def _load(self, version: str) -> Bundle:
        # A damaged copy is replaced.
        with suppress(UserError):
            return super()._load(version)
        packed = run_on_cluster(self._settings, [CONTROL, BUNDLES], partial(_fetch, version))
        return unpack_bundle(version, packed, self._folder)


def fetch_bundle(settings: KafkaSettings, version: str) -> Bundle:
    """A deployed bundle, of which no copy is kept on disk."""
    with tempfile.TemporaryDirectory(prefix="lendstream-") as folder:
        return KafkaBundleRegistry(settings, Path(folder)).get(version)


async def _fetch(version: str, cluster: Cluster) -> bytes:
    """The deployment says where the bundle is, so no other one is read."""
    latest = (await read_control(cluster)).latest
    if not (offsets := latest and latest.offsets_of(version)):
        raise UserError(f"bundle {version} was never published. Name its folder to `lendstream promote`.")
    return b"".join([record.value or b"" async for record in read_range(cluster, BUNDLE_LOG, offsets)])
