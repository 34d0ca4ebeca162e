"""The faults. Each method causes one, and returns once it is over. Those of different groups may overlap."""

import asyncio
import os
import signal
import time
import uuid
from contextlib import suppress

from kafka import TopicPartition as KafkaPartition

from lendstream.events.topics import ACTIVITY, APPLICANTS, APPLICATIONS, CREDIT_SCORES, INPUT_TOPICS, INTERVENTIONS
from lendstream.streams.topics import DEFAULT_PARTITIONS
from lendstream.streams.wire.cluster import run_on_cluster
from lendstream.streams.wire.errors import Interrupted
from lendstream.streams.wire.transactions import Transactions
from tests.faults.live.brokers import NODES
from tests.faults.live.supervisor import SERVICES, until
from tests.support.quotas import set_quota

# At most one fault of a group is under way at a time, so that Kafka keeps its quorum and one worker stays.
GROUPS = (
    ("kill_broker", "change_leaders", "freeze_broker", "stop_broker", "change_leaders", "lose_leader"),
    ("kill_worker", "freeze_worker", "join_or_leave", "wipe_worker"),
    tuple(f"{how}_{service}" for how in ("kill", "freeze") for service in SERVICES),
    ("open_transaction", "limit_reads", "open_transaction", "limit_writes"),
)
# Seconds. The longest outlast the brokers' and the workers' sessions, and `entity_timeout`.
DURATIONS_S = (2, 4, 7, 12, 18)


class Injector:
    def __init__(self, brokers, settings, supervisor, visitors, random, durations_s=DURATIONS_S):
        self._brokers, self._settings, self._supervisor, self._visitors = brokers, settings, supervisor, visitors
        self._random, self._durations_s = random, durations_s

    async def cause(self, fault):
        await asyncio.sleep(self._random.uniform(0, 3))
        how, _, service = fault.partition("_")
        if service not in SERVICES:
            await getattr(self, fault)()
        elif how == "kill":
            await self._restart(self._supervisor.services[service])
        else:
            await self._supervisor.services[service].freeze(self._duration_s())

    async def wait_for_the_gateway(self):
        """Until it has acknowledged all that was sent so far. It is not restarted for that."""
        began = time.time()
        await until(lambda: self._visitors.oldest_unacknowledged() > began, "the gateway to take every event")

    async def kill_broker(self):
        await self._take_down(self._random.choice(NODES), "kill", 0)

    async def stop_broker(self):
        await self._take_down(self._random.choice(NODES), "stop", 0)

    async def freeze_broker(self):
        pid = self._brokers.nodes[self._random.choice(NODES)].pid
        os.kill(pid, signal.SIGSTOP)
        await asyncio.sleep(self._duration_s())
        os.kill(pid, signal.SIGCONT)
        await asyncio.to_thread(self._brokers.wait_until_in_sync)

    async def change_leaders(self):
        partitions = await asyncio.to_thread(self._brokers.partitions)
        await asyncio.to_thread(self._brokers.assign, {each: self._shuffled_nodes() for each in partitions})

    async def lose_leader(self):
        """One partition of each of four topics is left with a single replica, whose broker stops."""
        node, topics = self._random.choice(NODES), (ACTIVITY, APPLICATIONS, APPLICANTS, CREDIT_SCORES)
        alone = [
            KafkaPartition(self._settings.topic(name), self._random.randrange(DEFAULT_PARTITIONS)) for name in topics
        ]
        await asyncio.to_thread(self._brokers.assign, {each: [node] for each in alone})
        # Not by a kill, which may lose what a lone replica has acknowledged.
        await self._take_down(node, "stop", self._duration_s())
        await asyncio.to_thread(self._brokers.assign, {each: self._shuffled_nodes() for each in alone})

    async def kill_worker(self):
        await self._restart(self._random.choice(self._supervisor.workers))

    async def freeze_worker(self):
        await self._random.choice(self._supervisor.workers).freeze(self._duration_s())

    async def wipe_worker(self):
        await self._remove_worker(signal.SIGKILL)
        await self._supervisor.add_worker().wait_until_ready()

    async def join_or_leave(self):
        if len(self._supervisor.workers) == 2:
            await self._supervisor.add_worker().wait_until_ready()
        else:
            await self._remove_worker(signal.SIGTERM)

    async def limit_reads(self):
        await self._limit("consumer_byte_rate", 1500)

    async def limit_writes(self):
        await self._limit("producer_byte_rate", 2000)

    async def open_transaction(self):
        topics = self._random.sample([*INPUT_TOPICS, INTERVENTIONS], 2)
        await self._hold_open(topics, self._random.sample(range(DEFAULT_PARTITIONS), 2))

    async def hide_activity(self):
        await self._hold_open([ACTIVITY], range(DEFAULT_PARTITIONS))

    async def _hold_open(self, topics, partitions):
        """Another producer's transaction hides what follows it, and is then aborted. Its records are not events."""
        duration_s, name = self._duration_s(), uuid.uuid4().hex

        async def hold(cluster):
            held = [each for topic in topics for each in cluster.partitions_of(topic) if each.partition in partitions]
            await (producer := Transactions(cluster, name, (duration_s + 5) * 1000)).reset()
            await producer._write({each: [(None, b"aborted")] for each in held}, with_offsets=False)
            await asyncio.sleep(duration_s)
            with suppress(Interrupted):
                await producer.reset()

        await asyncio.to_thread(run_on_cluster, self._settings, topics, hold)

    async def _limit(self, key, bytes_per_second):
        """For every client, on each broker."""
        await asyncio.to_thread(set_quota, self._settings, None, key, bytes_per_second)
        await asyncio.sleep(self._duration_s())
        await asyncio.to_thread(set_quota, self._settings, None, key, None)

    async def _take_down(self, node, how, seconds):
        broker = self._brokers.nodes[node]
        await asyncio.to_thread(getattr(broker, how))
        await asyncio.sleep(seconds)
        await asyncio.to_thread(broker.start)
        await asyncio.to_thread(self._brokers.wait_until_in_sync)

    async def _restart(self, process):
        await process.stop()
        await asyncio.sleep(self._duration_s() * self._random.randrange(2))
        process.start()
        await process.wait_until_ready()

    async def _remove_worker(self, stop_signal):
        workers = self._supervisor.workers
        await workers.pop(self._random.randrange(len(workers))).stop(stop_signal)

    def _duration_s(self):
        return self._random.choice(self._durations_s)

    def _shuffled_nodes(self):
        return self._random.sample(NODES, len(NODES))
