"""The scoring worker: the engine, run by the host on Lendstream's own topics."""

import asyncio
import re
from collections.abc import Mapping, Sequence, Set
from dataclasses import dataclass
from pathlib import Path

from lendstream.config import load_config
from lendstream.config.kafka import CHANGELOG, KafkaSettings
from lendstream.engine.engine import Engine
from lendstream.engine.ports import FetchResult, StepResult, Tally, TopicPartition
from lendstream.engine.state import keys
from lendstream.errors import UserError
from lendstream.events.topics import APPLICATIONS, OUTPUT_TOPICS, SOURCE_TOPICS
from lendstream.features.online.window_store import WindowStore
from lendstream.models.bundle import Bundle
from lendstream.models.registry import BundleRegistry
from lendstream.store import Store
from lendstream.streams.bundles import KafkaBundleRegistry
from lendstream.streams.connecting import KafkaUnavailableError
from lendstream.streams.topics import check_topics
from lendstream.streams.wire.errors import Interrupted
from lendstream.streams.worker.folder import open_folder
from lendstream.streams.worker.host import HostOptions, run_host
from lendstream.streams.worker.metrics import HostMetrics
from lendstream.streams.worker.scoring_metrics import ScoringMetrics
from lendstream.streams.worker.start_up import deploy_on_start
from lendstream.streams.worker.topology import Processor, Topology

MAX_SET_ASIDE = 100_000


@dataclass(frozen=True, kw_only=True)
class WorkerOptions(HostOptions):
    bundle: Path
    data_dir: Path
    config: Path | None = None
    # The (topic, partition, offset) of each message to make a dead letter of, unprocessed.
    set_aside: frozenset[tuple[str, int, int]] = frozenset()
    accept_incomplete: bool = False


def run_worker(settings: KafkaSettings, options: WorkerOptions, metrics: HostMetrics) -> None:
    """Returns after SIGINT or SIGTERM."""
    config = load_config(options.config) if options.config else None
    bundle = Bundle.load(options.bundle)
    layout = check_topics(settings)
    scoring_metrics = ScoringMetrics(metrics)
    with open_folder(options.data_dir, settings.prefix, layout, CHANGELOG) as folder:
        registry = KafkaBundleRegistry(settings, folder.path / "bundles", [bundle])
        # The compiled kernels and the bundles are loaded now, so that the group does not wait for them.
        WindowStore(bundle.features, "applicant_id")
        deployment = deploy_on_start(settings, folder, registry, bundle, config, options.accept_incomplete)
        for version in deployment.bundles_in_use:
            registry.get(version)

        def new_processor(stores: Mapping[int, Store]) -> ScoringProcessor:
            engine = Engine(stores, layout.partition_count, registry.loaded, options.set_aside)
            return ScoringProcessor(engine, registry, scoring_metrics)

        topology = Topology(
            group=settings.group,
            topics={name: settings.topic(name) for name in (*SOURCE_TOPICS, CHANGELOG, *OUTPUT_TOPICS)},
            sources=SOURCE_TOPICS,
            changelog=CHANGELOG,
            outputs=OUTPUT_TOPICS,
            new_processor=new_processor,
            read_last=APPLICATIONS,
            erasure_keys=(keys.ERASED, keys.LAST_ERASURE),
        )
        run_host(settings, topology, layout, folder, metrics, options)


class ScoringProcessor(Processor):
    """Gives the engine the bundles that it needs, and its tallies to the metrics."""

    def __init__(self, engine: Engine, registry: BundleRegistry, metrics: ScoringMetrics) -> None:
        self._engine = engine
        self._registry = registry
        self._metrics = metrics

    def positions(self) -> Mapping[TopicPartition, int]:
        return self._engine.positions()

    async def prepare(self, batches: Sequence[FetchResult]) -> None:
        for version in self._engine.bundles_needed(batches):
            try:
                # In a thread, so that the worker keeps its place in the group and its standbys meanwhile.
                await asyncio.to_thread(self._registry.get, version)
            except KafkaUnavailableError as error:
                raise Interrupted(f"could not fetch bundle {version}: {error}") from None
        if (deployment := self._engine.deployment) and len(self._registry.loaded) > len(deployment.bundles_named):
            self._registry.keep_only(deployment.bundles_named)

    def step(self, batches: Sequence[FetchResult], now_ms: int) -> StepResult:
        return self._engine.step(batches, now_ms)

    def paused(self) -> Set[TopicPartition]:
        return self._engine.paused

    def note_gap(self, source: TopicPartition, until_ms: int) -> None:
        self._engine.note_gap(source, until_ms)

    def note_commit(self, tallies: Sequence[Tally]) -> None:
        self._metrics.count(tallies)

    def report(self) -> Mapping[int, int]:
        statuses = self._engine.status()
        deployment = self._engine.deployment
        self._metrics.show(statuses, deployment.config.policy_version if deployment else "")
        return {partition: status.oldest_held_ms for partition, status in statuses.items() if status.oldest_held_ms}


def parse_set_aside(text: str, settings: KafkaSettings) -> set[tuple[str, int, int]]:
    """The messages that `TOPIC:PARTITION:OFFSET` or `TOPIC:PARTITION:FIRST-LAST` names."""
    pattern = r"(?P<topic>.+):(?P<partition>[0-9]{1,9}):(?P<first>[0-9]{1,18})(?:-(?P<last>[0-9]{1,18}))?"
    match = re.fullmatch(pattern, text)
    if not match or (topic := match["topic"].removeprefix(settings.topic(""))) not in SOURCE_TOPICS:
        raise UserError(
            f"--dead-letter: expected TOPIC:PARTITION:OFFSET, such as activity:3:1207, where TOPIC is one of "
            f"{', '.join(SOURCE_TOPICS)}; found {text!r}"
        )
    offsets = range(int(match["first"]), int(match["last"] or match["first"]) + 1)
    if not 0 < len(offsets) <= MAX_SET_ASIDE:
        raise UserError(f"--dead-letter: expected a rising range of at most {MAX_SET_ASIDE:,} offsets; found {text!r}")
    return {(topic, int(match["partition"]), offset) for offset in offsets}
