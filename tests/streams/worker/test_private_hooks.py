"""What the worker relies on in Faust and aiokafka. When a pin moves, these say what to look at first."""

import asyncio
from importlib.metadata import version

import aiokafka
import faust
import pytest
from faust.stores import rocksdb
from faust.tables import TableManager
from faust.transport.drivers import aiokafka as driver

from lendstream.engine.ports import FetchResult
from lendstream.streams.worker import replicas
from lendstream.streams.worker.faust_app import WorkerApp
from lendstream.streams.worker.topology import Topology


def test_the_pinned_versions_are_installed():
    assert (version("faust-streaming"), aiokafka.__version__) == ("0.15.3", "0.14.0")


@pytest.mark.parametrize(
    ("owner", "hooks"),
    [
        (faust.App, "_new_transport"),
        (faust.Table, "_new_store"),
        (TableManager, "_update_channels on_rebalance on_start"),
        (rocksdb.Store, "_db_for_partition _open_for_partition offset_key partition_path"),
        (driver.Consumer, "_new_consumer_thread verify_event_path"),
        (driver.AIOKafkaConsumerThread, "_create_consumer _ensure_consumer Worker"),
    ],
)
def test_the_hooks_that_are_overridden_exist(owner, hooks):
    assert [hook for hook in hooks.split() if not hasattr(owner, hook)] == []


@pytest.mark.kafka
def test_faust_assigns_partitions_and_its_agent_runs_each_poll_once(lender, tmp_path, monkeypatch):
    lender.log_in("ann")

    async def scenario():
        settings = lender.settings
        topology = Topology(
            group=settings.group,
            topics={name: settings.topic(name) for name in ("activity", "changelog")},
            sources=["activity"],
            changelog="changelog",
            outputs=[],
            new_processor=None,
        )
        app = WorkerApp(settings, topology, tmp_path, standbys=1, session_timeout_ms=10_000)
        assignments, polls = asyncio.Queue(), []
        app.follow_group(lambda: asyncio.sleep(0), assignments.put_nowait)
        await app.start()
        try:
            assignment = await assignments.get()
            assert (assignment.actives, assignment.standbys) == ({0, 1}, set())
            assert assignment.membership.generation == 1

            batches = [FetchResult("activity", 0, (), 0, 0, 0)]
            app.step = polls.append
            await app.send_to_agent(batches)
            app.step = lambda _: 1 / 0
            with pytest.raises(ZeroDivisionError):
                await app.send_to_agent(batches)
            assert polls == [batches]

            replica = replicas.Replica(app.databases.open(1), shared_by=1)
            replica.apply({b"key": b"value"}, next_offset=5)
            assert app.tables["state"].persisted_offset(faust.types.TP(lender.settings.changelog_topic, 1)) == 4
            app.databases.keep_only({0})
            assert app.databases.partition_path(1).exists()
            monkeypatch.setattr(replicas, "UNASSIGNED_GRACE_S", 0)
            app.databases.keep_only({0})
            assert not list(tmp_path.glob("tables/*.db"))
        finally:
            await app.stop()

    asyncio.run(scenario())
