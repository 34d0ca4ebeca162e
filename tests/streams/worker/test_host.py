"""The host with a step function that is not the engine, in a group and on topics of its own."""

import multiprocessing
import urllib.request
from dataclasses import replace

import pytest

from lendstream.engine.ports import StepResult, TopicPartition
from lendstream.http_server import Listener, probes, serving_in_thread
from lendstream.simulator.broker import free_port
from lendstream.streams.connecting import open_admin
from lendstream.streams.topics import check_topics, describe_topics
from lendstream.streams.worker.folder import open_folder
from lendstream.streams.worker.host import HostOptions, run_host
from lendstream.streams.worker.metrics import HostMetrics
from lendstream.streams.worker.topology import Processor, Topology
from tests.support.kafka import produce, records_of
from tests.support.workers import wait_until

pytestmark = pytest.mark.kafka

TOPICS = {"numbers": "delete", "totals": "delete", "totals-changelog": "compact"}


class RunningTotal(Processor):
    """Publishes the sum of a partition's numbers so far. A zero makes the step wait for the file `gate`."""

    def __init__(self, stores, gate):
        self._stores, self._gate = stores, gate

    def positions(self):
        return {TopicPartition("numbers", p): int(store.get(b"position") or 0) for p, store in self._stores.items()}

    def step(self, batches, now_ms):
        result = StepResult()
        for batch in batches:
            store = self._stores[batch.partition]
            for record in batch.records:
                if record.value == b"0":
                    self._gate.with_name("waiting").touch()
                    wait_until(self._gate.exists, "the gate")
                total = b"%d" % (int(store.get(b"total") or 0) + int(record.value))
                store.put(b"total", total)
                store.put(b"position", b"%d" % (record.offset + 1))
                result.outputs[TopicPartition("totals", batch.partition)].append((None, total))
                result.positions[TopicPartition("numbers", batch.partition)] = record.offset + 1
        return result


def add_up(settings, folder, port):
    topology = Topology(
        group=settings.topic("adders"),
        topics={name: settings.topic(name) for name in TOPICS},
        sources=["numbers"],
        changelog="totals-changelog",
        outputs=["totals"],
        new_processor=lambda stores: RunningTotal(stores, folder.with_name("gate")),
    )
    with open_admin(settings) as admin:
        layout = replace(check_topics(settings), topics=describe_topics(admin, settings, TOPICS))
    metrics = HostMetrics()
    with (
        serving_in_thread(probes(metrics.registry, lambda: metrics.is_progressing), Listener(port=port)),
        open_folder(folder, settings.prefix, layout, topology.changelog) as state,
    ):
        run_host(settings, topology, layout, state, metrics, HostOptions(session_timeout_ms=30_000))


def test_another_step_function_runs_exactly_once_and_probes_answer_during_its_step(kafka_settings, tmp_path):
    settings, port, hosts = kafka_settings, free_port(), []
    with open_admin(settings) as admin:
        shape = {"num_partitions": 1, "replication_factor": 1}
        wanted = {settings.topic(name): shape | {"configs": {"cleanup.policy": how}} for name, how in TOPICS.items()}
        admin.create_topics(wanted)
        admin.wait_for_topics(list(wanted))

    def start(name):
        hosts.append(multiprocessing.get_context("forkserver").Process(target=add_up, args=(settings, name, port)))
        hosts[-1].start()
        return hosts[-1]

    def totals_once(count):
        wait_until(lambda: len(records_of(settings, "totals")) >= count, f"{count} totals")
        return [int(record.value) for record in records_of(settings, "totals")]

    try:
        produce(settings, "numbers", b"1", b"2")
        first = start(tmp_path / "a")
        assert totals_once(2) == [1, 3]

        produce(settings, "numbers", b"0", b"4")
        wait_until((tmp_path / "waiting").exists, "the long step")
        direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        with direct.open(f"http://127.0.0.1:{port}/healthz", timeout=60) as response:
            assert response.status == 200
        first.kill()
        first.join()

        (tmp_path / "gate").touch()
        second = start(tmp_path / "a")
        assert totals_once(4) == [1, 3, 3, 7]
        second.terminate()
        second.join()
        assert second.exitcode == 0
    finally:
        for host in hosts:
            host.kill()
