"""The reader against a real broker, with messages slipped in between its fetches."""

import asyncio
from contextlib import asynccontextmanager

import pytest

from lendstream.engine.ports import TopicPartition
from lendstream.events.topics import SOURCE_TOPICS
from lendstream.streams.wire.cluster import Cluster
from lendstream.streams.worker.sources import SourceReader
from lendstream.times import NEVER

pytestmark = pytest.mark.kafka

ACTIVITY, APPLICATIONS = TopicPartition("activity", 0), TopicPartition("applications", 0)


@asynccontextmanager
async def reading(settings, *others):
    cluster = Cluster(settings, {name: settings.topic(name) for name in SOURCE_TOPICS})
    await cluster.connect()
    await cluster.refresh_leaders()
    offsets = dict.fromkeys([*(TopicPartition(name, 0) for name in SOURCE_TOPICS), *others], 0)
    reader = SourceReader(cluster, offsets, read_last="applications")
    seen = set()
    while not others and len(seen) < len(SOURCE_TOPICS):
        seen |= {fetched.topic for fetched in await reader.poll(set()) if fetched.stable_offset == 0}
    yield reader
    await cluster.close()


def send_after_next_fetch(lender, reader, partition, value):
    fetch = reader.fetcher.fetch

    async def fetch_then_send(**options):
        reader.fetcher.fetch = fetch
        batches = await fetch(**options)
        lender.send_raw(*partition, value)
        return batches

    reader.fetcher.fetch = fetch_then_send


def values(batches):
    return {fetched.topic: [record.value for record in fetched.records] for fetched in batches if fetched.records}


def test_an_application_never_comes_before_activity_that_its_fetch_missed(lender):
    async def scenario():
        async with reading(lender.settings) as reader:
            lender.send_raw(*APPLICATIONS, b"application")
            send_after_next_fetch(lender, reader, ACTIVITY, b"login")
            assert values(await reader.poll(set())) == {"activity": [b"login"], "applications": [b"application"]}
            assert await reader.poll(set()) == []

    asyncio.run(scenario())


def test_an_application_from_a_polls_last_fetch_is_announced_and_handed_over_in_the_next(lender):
    async def scenario():
        async with reading(lender.settings) as reader:
            lender.send_raw(*APPLICATIONS, b"first")
            send_after_next_fetch(lender, reader, APPLICATIONS, b"second")
            (batch,) = await reader.poll(set())
            assert values([batch]) == {"applications": [b"first"]}
            assert (batch.next_offset, [record.value for record in batch.upcoming]) == (1, [b"second"])
            (batch,) = await reader.poll(set())
            assert (values([batch]), batch.upcoming) == ({"applications": [b"second"]}, ())

    asyncio.run(scenario())


def test_a_paused_partition_is_unreadable_until_it_is_fetched_again(lender):
    async def scenario():
        async with reading(lender.settings) as reader:
            assert await reader.poll({ACTIVITY}) == [(*ACTIVITY, (), 0, NEVER, NEVER, ())]
            assert await reader.poll(set()) == [(*ACTIVITY, [], 0, 0, 0, ())]
            await reader.poll({ACTIVITY})
            lender.send_raw(*ACTIVITY, b"login")
            assert await reader.poll({ACTIVITY}) == []
            assert values(await reader.poll(set())) == {"activity": [b"login"]}

    asyncio.run(scenario())


def test_a_session_that_the_broker_forgot_is_made_again(lender):
    async def scenario():
        async with reading(lender.settings) as reader:
            for session in reader.fetcher._sessions.values():
                session.id ^= 1
            lender.send_raw(*ACTIVITY, b"login")
            assert {fetched.stable_offset for fetched in await reader.poll(set())} == {NEVER}
            batches = await reader.poll(set())
            assert values(batches) == {"activity": [b"login"]}
            assert sorted(fetched.stable_offset for fetched in batches) == [0, 0, 0, 0, 0, 1]

    asyncio.run(scenario())


def test_a_backlog_is_taken_in_smaller_steps_once_another_partition_has_live_traffic(lender):
    async def scenario():
        other = TopicPartition("activity", 1)
        for _ in range(80):
            lender.send_raw(*ACTIVITY, b"x" * 50_000)
        async with reading(lender.settings, other) as reader:
            assert len(values(await reader.poll(set()))["activity"]) == 20
            assert reader.only_backlog
            lender.send_raw(*other, b"login")
            assert {batch.partition: len(batch.records) for batch in await reader.poll(set())} == {0: 20, 1: 1}
            assert (reader.backlog, reader.only_backlog) == (True, False)
            assert len(values(await reader.poll(set()))["activity"]) == 2

    asyncio.run(scenario())
