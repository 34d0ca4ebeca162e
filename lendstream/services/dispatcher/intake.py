"""Reads interventions, runs a delivery for each, and commits only past those that have ended."""

import asyncio
from collections import defaultdict
from collections.abc import Coroutine
from contextlib import suppress
from typing import Any

from aiokafka import AIOKafkaConsumer, ConsumerRebalanceListener, TopicPartition
from aiokafka.errors import KafkaError
from pydantic import ValidationError

from lendstream._util.progress import notice
from lendstream.errors import describe_invalid
from lendstream.events import Intervention
from lendstream.services.dispatcher.courier import Courier
from lendstream.streams.reading import Message

# Reading stops while this many deliveries are under way, as when the webhook is down.
_MOST_IN_HAND = 10_000
_COMMIT_EVERY_S = 1
_COMMIT_TIMEOUT_S = 3


class Intake(ConsumerRebalanceListener):  # type: ignore[misc]
    def __init__(self, consumer: AIOKafkaConsumer, courier: Courier, tasks: asyncio.TaskGroup) -> None:
        self._consumer = consumer
        self._courier = courier
        self._tasks = tasks
        self._stopping = asyncio.Event()
        self._has_refused_replay = False
        # By the intervention's id, or by the record's place if it has none.
        self._in_hand: dict[object, asyncio.Task[None]] = {}
        self._unfinished: defaultdict[TopicPartition, set[int]] = defaultdict(set)
        self._read_until: dict[TopicPartition, int] = {}
        self._committed: dict[TopicPartition, int] = {}

    def count_in_hand(self) -> int:
        return len(self._in_hand)

    async def read(self) -> None:
        while True:
            is_full = len(self._in_hand) >= _MOST_IN_HAND
            (self._consumer.pause if is_full else self._consumer.resume)(*self._consumer.assignment())
            for partition, records in (await self._consumer.getmany(timeout_ms=500, max_records=1000)).items():
                for record in records:
                    self._take(partition, record)
                self._read_until[partition] = records[-1].offset + 1

    async def commit_now_and_then(self) -> None:
        while True:
            await asyncio.sleep(_COMMIT_EVERY_S)
            await self._commit()

    async def hand_over(self) -> None:
        """Lets calls under way end, so that the partitions' next reader repeats none of them."""
        self._stopping.set()
        if self._in_hand:
            _, stuck = await asyncio.wait(self._in_hand.values(), timeout=self._courier.webhook.timeout_s + 2)
            for delivery in stuck:
                delivery.cancel()
        await self._commit()
        self._stopping = asyncio.Event()
        self._in_hand, self._unfinished, self._read_until, self._committed = {}, defaultdict(set), {}, {}

    async def on_partitions_revoked(self, revoked: Any) -> None:
        await self.hand_over()

    async def on_partitions_assigned(self, assigned: Any) -> None:
        """Reading starts at the committed offsets, and receipts tell what has ended beyond them."""

    def _take(self, partition: TopicPartition, record: Message) -> None:
        try:
            intervention = Intervention.model_validate_json(record.value or b"")
        except ValidationError as error:
            work = self._courier.bury(record, f"not an intervention: {describe_invalid(error):.300}")
            self._start((partition, record.offset), partition, record.offset, work)
            return
        if intervention.status != "send" or intervention.id in self._in_hand:
            return
        if intervention.replayed:
            self._refuse_replayed()
        else:
            work = self._courier.deliver(record, intervention, self._stopping)
            self._start(intervention.id, partition, record.offset, work)

    def _start(self, name: object, partition: TopicPartition, offset: int, work: Coroutine[Any, Any, bool]) -> None:
        unfinished, in_hand = self._unfinished[partition], self._in_hand

        async def finish() -> None:
            if await work:
                unfinished.remove(offset)
            del in_hand[name]

        unfinished.add(offset)
        in_hand[name] = self._tasks.create_task(finish())

    def _refuse_replayed(self) -> None:
        self._courier.metrics.deliveries.labels("skipped", "replayed").inc()
        if not self._has_refused_replay:
            notice("Skipping the interventions of a replay: history never contacts anyone.")
        self._has_refused_replay = True

    async def _commit(self) -> None:
        offsets = {
            partition: min(self._unfinished[partition], default=end) for partition, end in self._read_until.items()
        }
        if offsets != self._committed:
            # A missed commit costs only reading again.
            with suppress(KafkaError, TimeoutError):
                await asyncio.wait_for(self._consumer.commit(offsets), _COMMIT_TIMEOUT_S)
                self._committed = offsets
