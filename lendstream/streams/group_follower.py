"""The topic follower as a member of a consumer group."""

import asyncio
from collections.abc import Awaitable, Callable, Collection, Iterable, Mapping
from contextlib import suppress
from typing import Any

from aiokafka import ConsumerRebalanceListener, TopicPartition, errors

from lendstream.config.kafka import KafkaSettings
from lendstream.errors import UserError
from lendstream.streams.connecting import KafkaUnavailableError, explained
from lendstream.streams.follower import Follower, Message

_COMMIT_TIMEOUT_S = 30


class GroupFollower(Follower, ConsumerRebalanceListener):  # type: ignore[misc]
    """A follower that shares the partitions with the other members of a consumer group.

    Where the group has no offset yet, it starts at the oldest record or, without `from_start`, at the end. That place
    is committed at once, so that nothing which comes to a quiet partition is lost across a restart.
    """

    def __init__(
        self, settings: KafkaSettings, topics: Iterable[str], group: str, *, from_start: bool = True, **options: Any
    ) -> None:
        super().__init__(settings, topics, group_id=group, **options)
        self._from_start = from_start
        self._is_assigned = False
        self._releasing = asyncio.Lock()
        self._committed: dict[TopicPartition, int] = {}
        # Awaited before partitions go to another member, while offsets can still be committed.
        self.before_revoke: Callable[[], Awaitable[None]] | None = None

    async def commit(self, offsets: Mapping[TopicPartition, int]) -> None:
        """Leaves out partitions that have gone to another member, which then reads those records again."""
        assigned = self._consumer.assignment()
        if changed := {
            each: at for each, at in offsets.items() if each in assigned and at > self._committed.get(each, -1)
        }:
            with explained(self._settings), suppress(errors.CommitFailedError):
                try:
                    await asyncio.wait_for(self._consumer.commit(changed), _COMMIT_TIMEOUT_S)
                except TimeoutError:
                    raise errors.KafkaTimeoutError("the group's coordinator did not answer") from None
                self._committed |= changed

    def hold(self, is_held: bool) -> None:
        """Stops or resumes fetching, and stays in the group."""
        if self._is_assigned:
            (self._consumer.pause if is_held else self._consumer.resume)(*self._consumer.assignment())

    async def positions(self) -> dict[TopicPartition, int]:
        return await super().positions() if self._is_assigned else {}

    async def poll(self, timeout_s: float) -> list[list[Message]]:
        # During a rebalance aiokafka waits without a limit, even if the group refuses this member.
        with suppress(TimeoutError):
            async with asyncio.timeout(None if self._is_assigned else timeout_s + 1):
                return await super().poll(timeout_s)
        return []

    async def release(self) -> None:
        """Lets the caller finish with its partitions, after which there are no positions to commit."""
        async with self._releasing:
            if self.before_revoke and self._is_assigned:
                await self.before_revoke()
            self._is_assigned = False

    async def on_partitions_revoked(self, revoked: Collection[TopicPartition]) -> None:
        await self.release()

    async def on_partitions_assigned(self, assigned: Collection[TopicPartition]) -> None:
        self._consumer.pause(*assigned)
        try:
            with explained(self._settings):
                stored = {each: await self._consumer.committed(each) for each in assigned}
            self._committed = {partition: offset for partition, offset in stored.items() if offset is not None}
            positions = {each: self._committed.get(each, self._first_offsets.get(each, 0)) for each in assigned}
            with suppress(KafkaUnavailableError):
                await self.commit(positions)
        except UserError as error:
            # aiokafka would only log it.
            self._failure = error
        else:
            self.seek(positions)
            self._is_assigned = True

    async def _assign(self) -> None:
        extents = await self.extents()
        self._first_offsets = {each: span.start if self._from_start else span.stop for each, span in extents.items()}
        self._consumer.subscribe([self._settings.topic(name) for name in self._topics], listener=self)

    async def _pause_finished(self, ends: Mapping[TopicPartition, int]) -> dict[TopicPartition, int] | None:
        return await super()._pause_finished(ends) if self._is_assigned else None
