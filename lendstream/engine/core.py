"""The engine's step: records and state in, outputs and changed state out."""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping

from lendstream.config import Config
from lendstream.engine.context import Context
from lendstream.engine.credit_scores import publish_credit
from lendstream.engine.dropoff_scores import publish_risks, score_actions
from lendstream.engine.exchange import Exchange
from lendstream.engine.outputs import Outputs
from lendstream.engine.partition import Partition, PartitionStatus
from lendstream.engine.plan import Plan
from lendstream.engine.policy.triggers import Triggers
from lendstream.engine.ports import FetchResult, StepResult, TopicPartition
from lendstream.engine.progress import load_progress
from lendstream.engine.roster import Catalogue, Roster
from lendstream.models.bundle import Bundle
from lendstream.store import Store
from lendstream.times import NEVER


class Engine:
    """Runs the partitions of one assignment. All that a step changes and emits must be committed together."""

    def __init__(
        self,
        bundle: Bundle,
        config: Config,
        stores: Mapping[int, Store],
        partition_count: int,
        set_aside: Collection[tuple[str, int, int]] = (),
        accept_incomplete: bool = False,
        load_bundle: Callable[[str], Bundle] | None = None,
        routed: bool = False,
    ) -> None:
        """With `routed`, the host vouches that each applicant's events come on one partition, whichever that is."""
        catalogue, triggers = Catalogue(bundle, config.policy, load_bundle), Triggers(config.policy)
        self._exchange = exchange = Exchange(stores.keys(), partition_count)
        self._partitions: dict[int, Partition] = {}
        self.paused: set[TopicPartition] = set()
        for number, store in sorted(stores.items()):
            progress = load_progress(store, number)
            roster = Roster(store, catalogue, progress.clock_ms, accept_incomplete)
            outputs = Outputs(number, roster, config.policy.version)
            context = Context(
                number, store, config, triggers, progress, roster, outputs, exchange, exchange.mailboxes[number]
            )
            offsets = {(topic, offset) for topic, partition, offset in set_aside if partition == number}
            self._partitions[number] = Partition(context, offsets, routed)

    def positions(self) -> dict[TopicPartition, int]:
        """Where to start reading. A lane that was never read is absent."""
        return {
            (topic, number): position
            for number, partition in self._partitions.items()
            for topic, position in partition.positions.items()
        }

    def step(self, fetched: Iterable[FetchResult], now_ms: int) -> StepResult:
        """`now_ms` is the wall time at which each lane's reported offsets were last known to be true."""
        result, partitions = StepResult(), self._partitions.values()
        for partition in partitions:
            partition.context.outputs.result = result
        for news in fetched:
            self._partitions[news.partition].read(news, now_ms)
        for partition in partitions:
            partition.route(now_ms)
        for partition in partitions:
            partition.apply(now_ms)
        self._join_entities(now_ms)
        self._score()
        for partition in partitions:
            partition.finish()
        self._exchange.flush(result, now_ms)
        self.paused = {
            (topic, number) for number, partition in self._partitions.items() for topic in partition.merge.paused
        }
        return result

    def note_gap(self, partition: int) -> None:
        """Input was lost, so windows are whole again only from the next event on."""
        progress = self._partitions[partition].context.progress
        progress.covered_from_ms, progress.has_live_events = NEVER, False

    def status(self) -> dict[int, PartitionStatus]:
        return {number: partition.status() for number, partition in self._partitions.items()}

    def _join_entities(self, now_ms: int) -> None:
        partitions = self._partitions.values()
        while True:
            for partition in partitions:
                partition.entities.run(now_ms)
            for partition in partitions:
                partition.applicants.applications.join(now_ms)
            # An application that was parked under another bundle asks again.
            if not any(partition.context.mailbox.for_entities for partition in partitions):
                return

    def _score(self) -> None:
        """One call to each model for all partitions."""
        by_plan: defaultdict[Plan, list[Partition]] = defaultdict(list)
        for partition in self._partitions.values():
            if partition.context.changed:
                by_plan[partition.context.roster.plan].append(partition)
        for plan, partitions in by_plan.items():
            actions = [action for partition in partitions for action in partition.applicants.actions]
            if actions and plan.bundle.dropoff is not None:
                risks, start = score_actions(plan.bundle.dropoff, actions), 0
                for partition in partitions:
                    if own := partition.applicants.actions:
                        publish_risks(
                            partition.context, partition.applicants.contacts, own, risks[start : start + len(own)]
                        )
                        start += len(own)
            ready = [
                (partition.context, partition.applicants.contacts, pending)
                for partition in partitions
                for pending in partition.applicants.applications.ready
            ]
            if ready:
                publish_credit(plan, ready)
