"""The engine's step: records and state in, outputs and changed state out. It does no I/O and reads no clock."""

from collections.abc import Collection, Iterable, Mapping, Sequence

from lendstream.engine.deployment import Deployment, read_deployment
from lendstream.engine.partition import Partition
from lendstream.engine.plan import Plan
from lendstream.engine.ports import FetchResult, PartitionStatus, StepResult, TopicPartition
from lendstream.engine.shuffle import Shuffle
from lendstream.engine.stages.scoring import score_actions, score_applications
from lendstream.events.topics import CONTROL
from lendstream.models.bundle import Bundle
from lendstream.store import Store


class Engine:
    """Runs the partitions of one assignment. A step's outputs must be committed with the state that they rely on."""

    def __init__(
        self,
        stores: Mapping[int, Store],
        partition_count: int,
        bundles: Mapping[str, Bundle],
        set_aside: Collection[tuple[str, int, int]] = (),
        routed: bool = False,
    ) -> None:
        """The host adds to `bundles` those that `bundles_needed` names.

        `set_aside` has the topic, partition and offset of records to turn into dead letters unread. With `routed`,
        the host vouches that each applicant's events come on one partition, whichever that is.
        """
        self._bundles = bundles
        self._shuffle = Shuffle(stores.keys(), partition_count)
        self._partitions = {
            number: Partition(
                number,
                store,
                self._shuffle,
                {(topic, offset) for topic, partition, offset in set_aside if partition == number},
                routed=routed,
            )
            for number, store in sorted(stores.items())
        }
        self.deployment: Deployment | None = None
        self._note_deployments(partition.state.deployment for partition in self._partitions.values())
        self._plan: Plan | None = None
        # What came before there was a deployment.
        self._waiting: list[FetchResult] = []
        # The topic partitions that are so far ahead that the host should not fetch them.
        self.paused: set[TopicPartition] = set()

    def positions(self) -> dict[TopicPartition, int]:
        """Where to start reading. A topic partition that was never read is absent."""
        return {
            TopicPartition(topic, number): position
            for number, partition in self._partitions.items()
            for topic, position in partition.positions.items()
        }

    def bundles_needed(self, batches: Sequence[FetchResult]) -> set[str]:
        """Notes any new deployment in the batches, and returns the versions that the host must load before `step`."""
        self._read_control(batches)
        return self.deployment.bundles_in_use - self._bundles.keys() if self.deployment else set()

    def step(self, batches: Sequence[FetchResult], now_ms: int) -> StepResult:
        """Takes a poll through the stages. `now_ms` is the wall time at which its offsets were last known to be true.

        Each stage runs on all partitions before the next begins, so that their messages to one another are handled
        within the step, and each model is called once.
        """
        result, partitions = StepResult(), list(self._partitions.values())
        self._waiting += batches
        if (plan := self._follow_deployment(batches, now_ms)) is None:
            return result
        emitters = [partition.out for partition in partitions]
        for out in emitters:
            out.result = result

        batches, self._waiting = self._waiting, []
        for batch in batches:
            self._partitions[batch.partition].read(batch, now_ms)
        own = [partition.route(now_ms) for partition in partitions]
        applied = [partition.apply(events, now_ms) for partition, events in zip(partitions, own, strict=True)]
        # An application is ready at once if it needs no other entity, and otherwise when its last answer is in.
        ready = [partition.read_features(work, now_ms) for partition, work in zip(partitions, applied, strict=True)]
        for partition in partitions:
            partition.serve_entities(now_ms)
        for partition, applications in zip(partitions, ready, strict=True):
            applications += partition.join_features(now_ms)
        nudges = score_actions(plan, list(zip(emitters, applied, strict=True)))
        scores = score_applications(plan, list(zip(emitters, ready, strict=True)))
        changed = [
            partition.number
            for partition, work, its_nudges, its_scores in zip(partitions, applied, nudges, scores, strict=True)
            if partition.finish(work, its_nudges, its_scores)
        ]

        result.relies_on = {place.partition for place, records in result.outputs.items() if records}
        if self._shuffle.flush(result, now_ms):
            # A message must not be committed by its receiver alone, or by its sender alone.
            result.relies_on.update(changed)
        self.paused = {TopicPartition(topic, each.number) for each in partitions for topic in each.merge.paused}
        return result

    def note_gap(self, place: TopicPartition, until_ms: int) -> None:
        """Kafka deleted input unread, up to that timestamp. Windows that reach back before it are incomplete."""
        self._partitions[place.partition].note_gap(place.topic, until_ms)

    def status(self) -> dict[int, PartitionStatus]:
        return {number: partition.status() for number, partition in self._partitions.items()}

    def _follow_deployment(self, batches: Sequence[FetchResult], now_ms: int) -> Plan | None:
        """Puts the newest deployment in force on all partitions. Returns its plan, or None if there is none yet."""
        self._read_control(batches)
        if self.deployment and (self._plan is None or self._plan.deployment is not self.deployment):
            self._plan = Plan(self.deployment, self._bundles)
            for partition in self._partitions.values():
                partition.deploy(self._plan, now_ms)
        return self._plan

    def _read_control(self, batches: Sequence[FetchResult]) -> None:
        records = (record for batch in batches if batch.topic == CONTROL for record in batch.records)
        self._note_deployments(read_deployment(record.value) for record in records)

    def _note_deployments(self, found: Iterable[Deployment | None]) -> None:
        for deployment in filter(None, found):
            if deployment.number > (self.deployment.number if self.deployment else 0):
                self.deployment = deployment
