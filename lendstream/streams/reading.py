"""The topic follower for code that is not async. It runs on an event loop in a thread of its own."""

import weakref
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any, Self, TypeVar

from aiokafka import TopicPartition
from anyio.from_thread import start_blocking_portal

from lendstream.config.kafka import KafkaSettings
from lendstream.streams.follower import Follower, Loss, Message, log_loss

Result = TypeVar("Result")


class Reader:
    """Has the methods and options of `Follower`, which describes them. One thread at a time may use it.

    `on_loss` is called in that thread. `kind` is the class of follower to run.
    """

    def __init__(
        self,
        settings: KafkaSettings,
        topics: Iterable[str],
        *,
        on_loss: Callable[[Loss], None] = log_loss,
        kind: Callable[..., Follower] = Follower,
        **options: Any,
    ) -> None:
        self._on_loss = on_loss
        self._losses: list[Loss] = []
        # A short wait, because a new stretch cannot be fetched until the last fetch has returned.
        self.follower = kind(settings, topics, on_loss=self._losses.append, **{"fetch_max_wait_ms": 10} | options)
        with ExitStack() as stack:
            self._portal = stack.enter_context(start_blocking_portal())
            stack.enter_context(self._portal.wrap_async_context_manager(self.follower))
            # Also called if the reader is dropped or the program ends, while the thread can still be stopped.
            self.close = weakref.finalize(self, stack.pop_all().close)
        self.partitions, self.topic_ids = self.follower.partitions, self.follower.topic_ids

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def extents(self, partitions: Sequence[TopicPartition] | None = None) -> dict[TopicPartition, range]:
        return self.call(self.follower.extents, partitions)

    def ends(self, *, of_log: bool = False) -> dict[TopicPartition, int]:
        return self.call(partial(self.follower.ends, of_log=of_log))

    def unread(self, positions: Mapping[TopicPartition, int]) -> dict[TopicPartition, range]:
        return self.call(self.follower.unread, positions)

    def seek(self, positions: Mapping[TopicPartition, int]) -> None:
        self._portal.call(self.follower.seek, positions)

    def poll(self, timeout_s: float) -> list[list[Message]]:
        return self.call(self.follower.poll, timeout_s)

    def read(self, spans: Mapping[TopicPartition, range]) -> Iterator[list[Message]]:
        return self._iterate(self._portal.call(self.follower.read, spans))

    def read_until(self, ends: Mapping[TopicPartition, int]) -> Iterator[list[Message]]:
        return self._iterate(self.follower.read_until(ends))

    def first_records(self, spans: Mapping[TopicPartition, range]) -> dict[TopicPartition, Message]:
        return self.call(self.follower.first_records, spans)

    def record_at(self, topic: str, partition: int, offset: int) -> Message | None:
        return self.call(self.follower.record_at, topic, partition, offset)

    def call(self, method: Callable[..., Awaitable[Result]], *arguments: object) -> Result:
        """Runs one of the follower's methods. Ctrl-C cancels it."""
        running = self._portal.start_task_soon(method, *arguments)
        try:
            result = running.result()
        finally:
            running.cancel()
        while self._losses:
            self._on_loss(self._losses.pop(0))
        return result

    def _iterate(self, batches: AsyncIterator[list[Message]]) -> Iterator[list[Message]]:
        async def next_batch() -> list[Message] | None:
            return await anext(batches, None)

        while batch := self.call(next_batch):
            yield batch
