"""What a worker's start does to the deployment. A takeover, and a restart with the same options, do nothing.

The first worker on a prefix deploys its `--bundle` and `--config`. A later one changes the deployment only with an
option that is new: one that differs from what its folder last started with or, if the folder has never had that
option, that no deployment of the prefix has ever had. So a rolling restart with a new bundle or config deploys it,
and a worker with old options brings nothing back.
"""

import logging
from contextlib import suppress
from dataclasses import dataclass, field

import msgspec
from msgspec.structs import replace

from lendstream.config import ServingConfig
from lendstream.config.kafka import CHANGELOG, KafkaSettings
from lendstream.engine.deployment import Deployment, PauseCommand, Published, decode_settings, encode_settings
from lendstream.engine.migration import RELEASED_ROSTER_KEY, released_deployment, released_launch
from lendstream.engine.policy.checks import check_config, config_warnings
from lendstream.engine.state import keys
from lendstream.errors import UserError
from lendstream.events.topics import BUNDLES, CONTROL, INPUT_TOPICS
from lendstream.models.bundle import Bundle
from lendstream.models.registry import BundleRegistry
from lendstream.streams.deployments import BUNDLE_LOG, ControlLog, read_control, write_deployment
from lendstream.streams.wire.cluster import LOG_END, Cluster, run_on_cluster
from lendstream.streams.wire.fetch import read_range
from lendstream.streams.worker.folder import StateFolder
from lendstream.times import now_ms

logger = logging.getLogger(__name__)


@dataclass
class _Prefix:
    """What a starting worker finds. All but the first two fields are read only if there is no deployment."""

    control: ControlLog
    has_input: bool
    # What one partition's state says is serving, by key: a format 1 roster, or else a deployment.
    serving: dict[bytes, bytes] = field(default_factory=dict)
    # The bundles on Kafka, each in one record as format 1 wrote them.
    published: list[Published] = field(default_factory=list)
    running_workers: int = 0


def deploy_on_start(
    settings: KafkaSettings,
    folder: StateFolder,
    registry: BundleRegistry,
    bundle: Bundle,
    config: ServingConfig | None,
    accept_incomplete: bool,
) -> Deployment:
    """Returns the deployment that is in force after this start."""
    prefix = run_on_cluster(settings, [CONTROL, BUNDLES, CHANGELOG, *INPUT_TOPICS], _read_prefix)
    started_with = folder.started_with

    def change(log: ControlLog) -> Deployment:
        current = log.latest or _first_deployment(prefix, log, bundle, config or ServingConfig())
        history = [*log.deployments, current]
        new_bundle = bundle if _is_new_bundle(bundle, started_with.get("bundle"), current) else None
        new_config = config if config and _is_new_config(config, started_with.get("config"), history) else None
        return current.promote(new_bundle, new_config, accept_incomplete=accept_incomplete or not prefix.has_input)

    deployment = prefix.control.latest
    # Most starts change nothing, and need not take the lock.
    if deployment is None or (wanted := change(prefix.control)) != deployment or _lacks(deployment, bundle):
        if deployment and wanted.settings != deployment.settings:
            check_config(registry.get(wanted.champion.version), wanted.config)
        deployment = write_deployment(settings, change, bundle)
    folder.remember_start({"bundle": bundle.version} | ({"config": encode_settings(config)} if config else {}))
    _log_what_serves(deployment, bundle, config)
    if bundle.version == deployment.champion.version:
        for warning in config_warnings(bundle, deployment.config):
            logger.warning("%s", warning)
    return deployment


def _is_new_bundle(bundle: Bundle, last_version: str | None, deployment: Deployment) -> bool:
    if last_version:
        return bundle.version != last_version
    return bundle.version not in deployment.bundles_named | {each.version for each in deployment.published}


def _is_new_config(config: ServingConfig, last_settings: str | None, history: list[Deployment]) -> bool:
    known = {last_settings} if last_settings else {deployment.settings for deployment in history}
    # Encoded again, since a later version of Lendstream may spell out more defaults.
    return encode_settings(config) not in {encode_settings(decode_settings(settings)) for settings in known}


def _lacks(deployment: Deployment, bundle: Bundle) -> bool:
    """Whether the deployment names this bundle, but Kafka does not have it."""
    return bundle.version in deployment.bundles_named and not deployment.offsets_of(bundle.version)


def _first_deployment(prefix: _Prefix, log: ControlLog, bundle: Bundle, config: ServingConfig) -> Deployment:
    """What the state says was serving, if there is state, and otherwise this worker's bundle and config."""
    if prefix.running_workers:
        raise UserError(
            "workers of an earlier Lendstream are running on this prefix. Stop every worker, then upgrade: the two "
            "versions cannot share the state. A killed worker counts until its --session-timeout has passed."
        )
    if roster := prefix.serving.get(RELEASED_ROSTER_KEY):
        # The bundle that the workers were started with is not new, even if promotions have long since replaced it.
        published = {each.version: each for each in (Published(released_launch(roster)), *prefix.published)}
        return replace(released_deployment(roster, config, log.commands), published=tuple(published.values()))
    if stored := prefix.serving.get(keys.DEPLOYMENT):
        # The control topic's records were deleted. Starting again from number 1 would leave the workers deaf.
        deployment = msgspec.msgpack.decode(stored, type=Deployment)
    else:
        deployment = Deployment.first(bundle, config)
    for message in reversed(log.commands):
        with suppress(ValueError, RecursionError):
            paused = msgspec.json.decode(message, type=PauseCommand).paused
            return deployment.pause(0) if paused else deployment.resume(now_ms())
    return deployment


async def _read_prefix(cluster: Cluster) -> _Prefix:
    inputs = [partition for topic in INPUT_TOPICS for partition in cluster.partitions_of(topic)]
    prefix = _Prefix(await read_control(cluster), any((await cluster.log_offsets(inputs, LOG_END)).values()))
    if prefix.control.latest is None:
        prefix.running_workers = await cluster.count_members(cluster.settings.group)
        prefix.serving = {} if prefix.running_workers else await _read_serving(cluster)
        prefix.published = [
            Published(record.key.decode(errors="replace"), record.offset, record.offset + 1)
            async for record in read_range(cluster, BUNDLE_LOG)
            if record.key
        ]
    return prefix


async def _read_serving(cluster: Cluster) -> dict[bytes, bytes]:
    """Reads the changelog up to the end of the first partition that has state."""
    for partition in cluster.partitions_of(CHANGELOG):
        records = read_range(cluster, partition)
        latest = {each.key: each.value async for each in records if each.key in (RELEASED_ROSTER_KEY, keys.DEPLOYMENT)}
        if found := {key: value for key, value in latest.items() if key and value}:
            return found
    return {}


def _log_what_serves(deployment: Deployment, bundle: Bundle, config: ServingConfig | None) -> None:
    serving, policy = deployment.champion.version, deployment.config.policy_version
    paused = " Contacts are paused." if deployment.paused else ""
    logger.info("Bundle %s is serving, under policy %s.%s", serving, policy, paused)
    if bundle.version != serving:
        logger.warning(
            "--bundle %s is not the one that serves. `lendstream promote` would change that.", bundle.version
        )
    if config and encode_settings(config) != encode_settings(deployment.config):
        logger.warning("--config is not the one in force. `lendstream promote --config` would change that.")
