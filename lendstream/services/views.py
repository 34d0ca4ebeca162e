"""A service's in-memory view of recent records, and what keeps it up to date."""

import asyncio
import logging
import time
from collections.abc import AsyncIterator, Collection
from contextlib import AsyncExitStack, asynccontextmanager
from typing import Any, Generic, Protocol, TypeVar

from lendstream.config.kafka import KafkaSettings
from lendstream.events.control import is_live
from lendstream.events.decoding import Event, InvalidEventError, read_event
from lendstream.events.erasure import erased_until
from lendstream.events.topics import CONTROL
from lendstream.streams.connecting import KafkaUnavailableError
from lendstream.streams.follower import Follower, Message, arrived_ms
from lendstream.times import HOUR_MS, now_ms

_CHECK_EVERY_S = 2
_STALE_AFTER_S = 10
_UNHURRIED = {"fetch_min_bytes": 2**16, "fetch_max_wait_ms": 100}

Key = TypeVar("Key")
Value = TypeVar("Value")

log = logging.getLogger(__name__)


class View(Protocol):
    def note(self, topic: str, record: Message) -> None:
        """Takes in one committed record. The topic has no prefix."""

    def forget(self, before_ms: int) -> None:
        """Drops what came from records with earlier Kafka timestamps."""


class Recent(Generic[Key, Value]):
    """A dictionary that knows the Kafka timestamp of the latest record behind each entry."""

    def __init__(self) -> None:
        self._entries: dict[Key, tuple[int, Value]] = {}

    def __len__(self) -> int:
        return len(self._entries)

    def get(self, key: Key) -> Value | None:
        _, value = self._entries.get(key, (0, None))
        return value

    def put(self, key: Key, value: Value, stamp_ms: int) -> None:
        earlier_ms, _ = self._entries.get(key, (stamp_ms, None))
        self._entries[key] = max(earlier_ms, stamp_ms), value

    def forget(self, before_ms: int) -> None:
        self._entries = {key: (stamp, value) for key, (stamp, value) in self._entries.items() if stamp >= before_ms}


class Erasures(Recent[str, int]):
    """Each erased applicant's cut-off."""

    def note(self, update: Event, record: Message) -> None:
        if update.erase:
            until_ms = erased_until(update.time, arrived_ms(record), live=is_live(record.headers))
            if not self.cover(update.applicant_id, until_ms):
                self.put(update.applicant_id, until_ms, arrived_ms(record))

    def cover(self, applicant_id: str, time_ms: int) -> bool:
        until_ms = self.get(applicant_id)
        return until_ms is not None and time_ms <= until_ms


def valid_event(topic: str, record: Message) -> Event | None:
    """The record's event, judged at the time when it reached Kafka. None for what the workers make a dead letter."""
    try:
        return read_event(topic, record.value, arrived_ms(record))
    except InvalidEventError:
        return None


class ViewUpdater:
    """Gives a view each record as it comes, and lets a caller wait until the view is current."""

    def __init__(self, settings: KafkaSettings, view: View, memory_ms: int, followers: list[Follower]) -> None:
        self._settings, self._view, self._memory_ms, self._followers = settings, view, memory_ms, followers
        # When the last question that the view has caught up with was asked, by `to_log_end`.
        self._current_at = {False: 0.0, True: 0.0}
        self._asking = {False: asyncio.Lock(), True: asyncio.Lock()}

    def is_healthy(self) -> bool:
        return time.monotonic() - self._current_at[False] < _STALE_AFTER_S

    async def catch_up(self, *, to_log_end: bool = False) -> None:
        """Returns once the view holds every record that was committed before the call. Waits out an outage.

        Another producer's open transaction hides the records behind it. `to_log_end` waits for those too.
        """
        called_at = time.monotonic()
        async with self._asking[to_log_end]:
            while self._current_at[to_log_end] <= called_at:
                asked_at = time.monotonic()
                try:
                    await asyncio.gather(*(_reach_ends(follower, to_log_end) for follower in self._followers))
                    self._current_at[to_log_end] = asked_at
                except KafkaUnavailableError:
                    await asyncio.sleep(0.5)

    async def follow(self, follower: Follower) -> None:
        while True:
            # Nothing is awaited between taking records and noting them, so positions never run ahead of the view.
            for batch in await follower.poll(1):
                topic = self._settings.unprefixed(batch[0].topic)
                for record in batch:
                    self._view.note(topic, record)

    async def watch(self) -> None:
        """Logs outages, and keeps the view within its memory."""
        swept_ms = now_ms()
        while True:
            await asyncio.sleep(_CHECK_EVERY_S)
            try:
                await asyncio.wait_for(self.catch_up(), _STALE_AFTER_S)
            except TimeoutError:
                log.warning("Cannot keep up with Kafka at %s; it may be down. Still trying.", self._settings.broker)
                await self.catch_up()
                log.info("Caught up with Kafka again.")
            if now_ms() - swept_ms > min(HOUR_MS, self._memory_ms):
                swept_ms = now_ms()
                self._view.forget(swept_ms - self._memory_ms)


async def _reach_ends(follower: Follower, of_log: bool) -> None:
    ends, warn_at = await follower.ends(of_log=of_log), time.monotonic() + _STALE_AFTER_S
    while any(position < ends[partition] for partition, position in (await follower.positions()).items()):
        if of_log and time.monotonic() > warn_at:
            log.warning("Waiting for records that cannot be read yet. `lendstream lag` shows any open transaction.")
            warn_at = time.monotonic() + _STALE_AFTER_S
        await asyncio.sleep(0.005)


@asynccontextmanager
async def keep_updated(
    settings: KafkaSettings, view: View, topics: Collection[str], memory_ms: int, unhurried: Collection[str] = ()
) -> AsyncIterator[ViewUpdater]:
    """Fills the view with the last `memory_ms` of those topics, or all of `control`, and follows them during the block.

    A fetch for each record is costly, so `unhurried` topics are followed too, but many records at a time.
    """
    async with AsyncExitStack() as stack:
        paces: list[tuple[Collection[str], dict[str, Any]]] = [(topics, {}), (unhurried, _UNHURRIED)]
        followers = [
            await stack.enter_async_context(Follower(settings, names, **pace)) for names, pace in paces if names
        ]
        for follower in followers:
            whole = [partition for partition in follower.partitions if partition.topic == settings.topic(CONTROL)]
            starts = await follower.offsets_since(now_ms() - memory_ms)
            follower.seek(starts | dict.fromkeys(whole, 0))
        updater = ViewUpdater(settings, view, memory_ms, followers)
        tasks = await stack.enter_async_context(asyncio.TaskGroup())
        running = [tasks.create_task(updater.follow(follower)) for follower in followers]
        await updater.catch_up()
        running.append(tasks.create_task(updater.watch()))
        yield updater
        for task in running:
            task.cancel()
