"""Whether a config fits a bundle, and whether a cluster is fit to serve them. Nothing is changed."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import msgspec
from kafka import KafkaAdminClient

from lendstream.config import ServingConfig, load_config
from lendstream.config.features import velocities, with_parts
from lendstream.config.kafka import CHANGELOG, KafkaSettings
from lendstream.engine.coverage import Coverage, StoredCoverage
from lendstream.engine.deployment import Deployment
from lendstream.engine.policy.checks import check_config, config_warnings
from lendstream.engine.policy.scopes import ApplicationScope
from lendstream.engine.state import keys
from lendstream.errors import UserError
from lendstream.events.topics import CONTROL
from lendstream.models.bundle import Bundle
from lendstream.streams.acls import Acl, acls_by_service, missing_acls
from lendstream.streams.bundles import fetch_bundle
from lendstream.streams.connecting import open_admin
from lendstream.streams.deployments import read_control
from lendstream.streams.reading import Reader
from lendstream.streams.topics import check_topics
from lendstream.streams.wire.cluster import run_on_cluster
from lendstream.times import now_ms

_OLDEST_KAFKA = (2, 8)
# KAFKA-20734.
_FIRST_KAFKA_THAT_LOSES_COMMITS = (4, 3)
_NAMES_SHOWN = 5


@dataclass(frozen=True)
class Finding:
    check: str
    result: Literal["ok", "warning", "failed", "skipped"]
    detail: str


def check_fitness(
    bundle_path: Path | None, config_path: Path | None, settings: KafkaSettings | None, service: str
) -> Iterator[Finding]:
    """A file that cannot be read, or a cluster that cannot be reached, raises `UserError`."""
    config = load_config(config_path) if config_path else None
    bundle = Bundle.load(bundle_path) if bundle_path else None
    if bundle:
        yield Finding("bundle", "ok", f"Bundle {bundle.version} is whole.")
    if bundle and config:
        yield from _config_fit(bundle, config)
    elif config:
        yield Finding("config", "ok", "It is valid." + ("" if settings else " Pass --bundle to see if it fits one."))
    if settings:
        yield from _cluster(settings, service, bundle, config)


def _config_fit(bundle: Bundle, config: ServingConfig) -> Iterator[Finding]:
    try:
        Deployment.first(bundle, config)
    except UserError as error:
        yield Finding("config", "failed", str(error))
        return
    yield Finding("config", "ok", f"Policy {config.policy_version} fits bundle {bundle.version}.")
    yield from (Finding("config", "warning", warning) for warning in config_warnings(bundle, config))


def _cluster(
    settings: KafkaSettings, service: str, bundle: Bundle | None, config: ServingConfig | None
) -> Iterator[Finding]:
    needed = acls_by_service(settings)[service]
    with open_admin(settings) as admin:
        yield _version(admin)
        missing = missing_acls(admin, settings, needed)
    if missing:
        listed = "; ".join(f"{acl.operation} on {acl.resource} {acl.name}{'*' * acl.prefixed}" for acl in missing)
        yield Finding("ACLs", "failed", f"As `{service}`, this user lacks: {listed}.")
    else:
        yield Finding("ACLs", "ok", f"This user lacks none that `{service}` needs, as far as Kafka tells.")
    try:
        layout = check_topics(settings)
    except UserError as error:
        yield Finding("topics", "failed", str(error))
        yield Finding("warm-up", "skipped", "It needs sound topics.")
        return
    yield Finding("topics", "ok", f"All {len(layout.topics)} are sound, with {layout.partition_count} partitions.")
    if missing or Acl("Read", "Topic", settings.changelog_topic) not in needed:
        yield Finding("warm-up", "skipped", "It needs the ACLs of `operator` or `worker`.")
    else:
        yield from _deployment(settings, bundle, config)


def _version(admin: KafkaAdminClient) -> Finding:
    """Brokers do not state their version, so it is inferred from the requests that they know."""
    version = admin._manager.broker_version_data.broker_version[:2]
    found = f"The broker speaks the protocol of Kafka {'.'.join(map(str, version))}."
    if version < _OLDEST_KAFKA:
        return Finding("version", "failed", f"{found} Lendstream needs 2.8 or later.")
    if version >= _FIRST_KAFKA_THAT_LOSES_COMMITS:
        advice = "4.3 and 4.4 can lose a commit (KAFKA-20734), so restart their brokers one at a time."
        return Finding("version", "warning", f"{found} {advice}")
    return Finding("version", "ok", found)


def _deployment(settings: KafkaSettings, bundle: Bundle | None, config: ServingConfig | None) -> Iterator[Finding]:
    """Tries the bundle and the config as `promote` would, and judges the warm-up for what would then serve."""
    current = run_on_cluster(settings, [CONTROL], read_control).latest
    if current is None:
        yield Finding("warm-up", "warning", "No worker has started on this prefix, so nothing is warm yet.")
        return
    champion = bundle or fetch_bundle(settings, current.champion.version)
    try:
        check_config(champion, config or current.config)
        wanted = current.promote(bundle, config)
    except UserError as error:
        yield Finding("deployment", "failed", f"`promote` would be refused: {error}")
        return
    serving = f"Bundle {current.champion.version} is serving, under policy {current.config.policy_version}."
    yield Finding("deployment", "ok", serving + ("" if wanted == current else " `promote` would accept the change."))
    yield _warm_up(settings, champion, wanted.config)


def _warm_up(settings: KafkaSettings, bundle: Bundle, config: ServingConfig) -> Finding:
    read_by_rules = with_parts(ApplicationScope(bundle, config).features_read, bundle.features)
    features = velocities({**bundle.model_features, **read_by_rules} if bundle.credit else bundle.features)
    names = sorted({name for each in _coverages(settings) for name in each.incomplete(features, now_ms())})
    if not names:
        return Finding("warm-up", "ok", "Every window that a decision reads is whole.")
    listed = ", ".join(names[:_NAMES_SHOWN]) + (", ..." if len(names) > _NAMES_SHOWN else "")
    return Finding(
        "warm-up",
        "failed",
        f"{len(names)} of {len(features)} windows are incomplete ({listed}), so applications are referred. Start the "
        "live traffic, and then run `lendstream replay --warm` on a history that ends after it began.",
    )


def _coverages(settings: KafkaSettings) -> list[Coverage]:
    """What each partition last committed. This reads the whole changelog."""
    with Reader(settings, [CHANGELOG]) as reader:
        stored = {partition.partition: StoredCoverage() for partition in reader.partitions}
        for batch in reader.read(reader.extents()):
            for record in batch:
                if record.key == keys.COVERAGE and record.value:
                    stored[record.partition] = msgspec.msgpack.decode(record.value, type=StoredCoverage)
    return list(map(Coverage, stored.values()))
