import asyncio
import os
from concurrent.futures import wait

import pytest

from lendstream.config.kafka import KafkaSettings
from lendstream.streams.worker.faust_app import WorkerApp
from lendstream.streams.worker.replicas import Replica
from lendstream.streams.worker.topology import Topology

# The first and the last key, which RocksDB's manifest names too.
PEOPLE = b"\0\0 first person", b"\xff last person"


@pytest.mark.parametrize("is_cut_short", [False, True])
def test_an_erasure_is_compacted_out_of_every_file_even_across_a_restart(tmp_path, is_cut_short):
    def files_naming_people():
        return {path.name for path in tmp_path.glob("tables/*/*") for key in PEOPLE if key in path.read_bytes()}

    async def scenario():
        topics = {"in": "in", "log": "log"}
        topology = Topology(group="g", topics=topics, sources=["in"], changelog="log", outputs=[], new_processor=None)
        databases = WorkerApp(KafkaSettings(), topology, tmp_path, 0, 10_000).databases
        (tmp_path / "tables").mkdir(exist_ok=True)
        replica = Replica(databases.open(0), 1, (b"erased",))
        for number in range(1, 4):
            others = {b"key" + os.urandom(8): os.urandom(2000) for _ in range(3000)}
            replica.apply(others | dict.fromkeys(PEOPLE, b"value"), number)
            replica.database.flush()
        replica.apply({b"erased and expired": None}, 4)
        assert not replica.needs_compaction
        replica.apply({b"erased hash": b"time", **dict.fromkeys(PEOPLE)}, 5)
        assert replica.needs_compaction
        assert files_naming_people()

        if is_cut_short:
            databases.compact_erased({0: replica})
            databases.keep_only(set())
            replica = Replica(databases.open(0), 1, (b"erased",))
        while replica.needs_compaction:
            databases.compact_erased({0: replica})
            await asyncio.sleep(0.02)
        if databases._compaction:
            wait([databases._compaction.outcome])
        assert files_naming_people() == set()
        assert sum(key.startswith(b"key") for key in replica.database.keys()) == 9000  # noqa: SIM118
        databases.keep_only(set())

    asyncio.run(scenario())
