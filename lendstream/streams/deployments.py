"""Reads the deployment from the control topic, and changes it.

Every writer uses the same transactional id, which makes it a lock. Taking the id fences the writer before, whose
commit then fails, so that it reads the deployment again and makes its change to that.
"""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

import msgspec

from lendstream.config.kafka import KafkaSettings
from lendstream.engine.deployment import Deployment, PauseCommand, Published, encode_deployment, read_deployment
from lendstream.engine.ports import TopicPartition
from lendstream.errors import UserError
from lendstream.events.topics import BUNDLES, CONTROL
from lendstream.streams.connecting import open_admin
from lendstream.streams.lag import committed_offsets
from lendstream.streams.topics import describe_topics, missing_topic
from lendstream.streams.wire.cluster import LOG_END, Cluster, run_on_cluster
from lendstream.streams.wire.fetch import read_range
from lendstream.streams.wire.transactions import Transactions
from lendstream.times import NEVER, now_ms

# `pause` and `resume` work without the models' libraries.
if TYPE_CHECKING:
    from lendstream.models.bundle import Bundle

BUNDLE_LOG = TopicPartition(BUNDLES, 0)
BUNDLE_PART_BYTES = 4 << 20
# Short, since a writer that dies in its transaction holds up the control topic's readers for this long.
_TRANSACTION_TIMEOUT_MS = 10_000


@dataclass
class ControlLog:
    """What the control topic holds."""

    deployments: list[Deployment] = field(default_factory=list)
    # The other records, such as the pause commands that come before the first deployment.
    commands: list[bytes] = field(default_factory=list)

    @property
    def latest(self) -> Deployment | None:
        return max(self.deployments, key=lambda deployment: deployment.number, default=None)


async def read_control(cluster: Cluster) -> ControlLog:
    """Every partition holds the same records, so the first one will do."""
    log = ControlLog()
    async for record in read_range(cluster, TopicPartition(CONTROL, 0)):
        if deployment := read_deployment(record.value):
            log.deployments.append(deployment)
        elif record.value:
            log.commands.append(record.value)
    return log


def latest_deployment(settings: KafkaSettings) -> Deployment:
    _check_exist(settings, [CONTROL])
    return _required(run_on_cluster(settings, [CONTROL], read_control))


def change_deployment(
    settings: KafkaSettings,
    change: Callable[[Deployment], Deployment],
    bundle: "Bundle | None" = None,
    *,
    wait_s: float,
) -> Deployment:
    """Returns the new deployment once every partition follows it. `bundle` is published if the change names it."""
    _check_exist(settings, [CONTROL, BUNDLES])
    deployment = write_deployment(settings, lambda log: change(_required(log)), bundle)
    _wait_for_workers(settings, wait_s)
    return deployment


def write_deployment(
    settings: KafkaSettings, change: Callable[[ControlLog], Deployment], bundle: "Bundle | None" = None
) -> Deployment:
    """Writes what `change` makes of the control topic, unless that is its latest record. It may be called again."""
    attempted: Deployment | None = None

    async def attempt(cluster: Cluster) -> Deployment:
        nonlocal attempted
        transactions = await _lock(cluster)
        log = await read_control(cluster)
        if attempted and attempted in log.deployments:
            # The commit took place, and only its answer was lost.
            return attempted
        wanted = change(log)
        if bundle and bundle.version in wanted.bundles_named and not wanted.offsets_of(bundle.version):
            wanted = wanted.with_published(await _publish(transactions, bundle))
        if wanted != log.latest:
            _check_published(wanted, log.latest)
            attempted = wanted
            await _broadcast(cluster, transactions, encode_deployment(wanted))
        return wanted

    return run_on_cluster(settings, [CONTROL, BUNDLES], attempt)


def set_paused(settings: KafkaSettings, paused: bool, *, unless_resumed_after_ms: int = NEVER) -> bool:
    """Returns whether it changed anything. Needs no worker, no deployment, and no topic but the control topic."""

    async def attempt(cluster: Cluster) -> bool:
        transactions = await _lock(cluster)
        if (latest := (await read_control(cluster)).latest) is None:
            message = msgspec.json.encode(PauseCommand(paused))
        elif latest.paused == paused or any((each.until_ms or 0) > unless_resumed_after_ms for each in latest.pauses):
            return False
        else:
            message = encode_deployment(latest.pause(now_ms()) if paused else latest.resume(now_ms()))
        await _broadcast(cluster, transactions, message)
        return True

    _check_exist(settings, [CONTROL])
    return run_on_cluster(settings, [CONTROL], attempt)


async def _lock(cluster: Cluster) -> Transactions:
    transactions = Transactions(cluster, f"{cluster.settings.group}.deployment", _TRANSACTION_TIMEOUT_MS)
    await transactions.reset()
    return transactions


async def _broadcast(cluster: Cluster, transactions: Transactions, message: bytes) -> None:
    await transactions.commit({partition: [(None, message)] for partition in cluster.partitions_of(CONTROL)})


async def _publish(transactions: Transactions, bundle: "Bundle") -> Published:
    """Each part has its own transaction. Nobody looks for them until a deployment says where they are."""
    from lendstream.models.registry import pack_bundle

    packed, key = pack_bundle(bundle), bundle.version.encode()
    parts = [packed[start : start + BUNDLE_PART_BYTES] for start in range(0, len(packed), BUNDLE_PART_BYTES)]
    written = [(await transactions.commit({BUNDLE_LOG: [(key, part)]}))[BUNDLE_LOG] for part in parts]
    return Published(bundle.version, written[0].start, written[-1].stop)


def _check_published(wanted: Deployment, latest: Deployment | None) -> None:
    """Workers refuse nothing, so they must never be sent to a bundle that they cannot fetch."""
    for version in sorted(wanted.bundles_in_use - (latest.bundles_in_use if latest else set())):
        if not wanted.offsets_of(version):
            raise UserError(
                f"bundle {version} would serve, but it is not on Kafka: an earlier Lendstream read it from the "
                "workers' disks. Name its folder to `lendstream promote`, or to the first worker's --bundle."
            )


def _required(log: ControlLog) -> Deployment:
    if log.latest is None:
        raise UserError(
            "nothing is deployed on this prefix yet. Start a worker of this version of Lendstream: the first one "
            "deploys its --bundle and --config, or takes over what an earlier version was serving."
        )
    return log.latest


def _check_exist(settings: KafkaSettings, topics: Sequence[str]) -> None:
    with open_admin(settings) as admin:
        found = describe_topics(admin, settings, topics)
    if missing := [name for name in topics if name not in found]:
        raise missing_topic(settings, missing[0])


def _wait_for_workers(settings: KafkaSettings, wait_s: float) -> None:
    """Until the group has committed all that the control topic now holds."""
    deadline = time.monotonic() + wait_s
    ends = run_on_cluster(
        settings, [CONTROL], lambda cluster: cluster.log_offsets(cluster.partitions_of(CONTROL), LOG_END)
    )
    with open_admin(settings) as admin:
        while True:
            done = committed_offsets(admin, settings)
            behind = sum(done.get((settings.topic(CONTROL), each.partition), 0) < end for each, end in ends.items())
            if not behind:
                return
            if time.monotonic() > deadline:
                raise UserError(
                    f"after {wait_s:g} s, no worker has read the change on {behind} of {len(ends)} partitions. "
                    "It stays queued, and takes effect when they do."
                )
            time.sleep(0.1)
