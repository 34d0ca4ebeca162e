"""Starts workers by forking a process that has done their imports, and wires faults into their commit."""

import multiprocessing
import os
import signal
import sys
from contextlib import suppress

# Where a commit can be cut: before one of its requests, after the last, and after RocksDB is written.
STEPS = ("before_begin", "before_records", "before_offsets", "before_commit", "after_commit", "after_rocksdb")

_forks = multiprocessing.get_context("forkserver")
_forks.set_forkserver_preload(["tests.faults.launcher", "tests.faults.preload"])


class Forked:
    """What `WorkerProcess` needs of a `Popen`. `prepare` runs in the worker, before its command."""

    def __init__(self, arguments, log_file, prepare=None):
        self._process = _forks.Process(target=_run, args=(arguments, log_file, dict(os.environ), prepare), daemon=True)
        self._process.start()
        self.pid = self._process.pid
        self.kill = self._process.kill

    @property
    def returncode(self):
        return self._process.exitcode

    def poll(self):
        return self.returncode

    def wait(self, timeout=None):
        self._process.join(timeout)
        assert self.returncode is not None, "the worker did not exit"
        return self.returncode

    def send_signal(self, number):
        if self.returncode is None:
            os.kill(self.pid, number)


def _run(arguments, log_file, environment, prepare):
    from lendstream.cli import main

    with log_file.open("wb") as log:
        os.dup2(log.fileno(), sys.stderr.fileno())
    os.environ.clear()
    os.environ.update(environment)
    if prepare:
        prepare()
    main(arguments)


def order_file(folder, step, stop_signal):
    """The first worker to pass `step` with scores in its transaction deletes this file, and signals itself."""
    return folder / f"{step}.{stop_signal.name}"


def obey_orders(folder, fencing=True):
    from lendstream.engine.stages import entities
    from lendstream.engine.time import merge
    from lendstream.streams.wire.transactions import Membership, Transactions
    from lendstream.streams.worker.replicas import Replica

    # On a busy machine a broker's restart can outlast the lease, and the workers would then end the replay.
    merge.REPLAY_LEASE_MS *= 10
    entities.REPLAY_LEASE_MS *= 10
    has_scores = False

    def reach(step):
        for stop_signal in (signal.SIGKILL, signal.SIGSTOP) if has_scores else ():
            with suppress(FileNotFoundError):
                order_file(folder, step, stop_signal).unlink()
                os.kill(os.getpid(), stop_signal)

    def reach_before(step, method):
        async def wired(*arguments):
            reach(step)
            return await method(*arguments)

        return wired

    commit, mark_committed = Transactions.commit, Replica.mark_committed

    async def wired_commit(self, records, read=None):
        nonlocal has_scores
        has_scores = any(topic.endswith("-scores") for topic, _ in records)
        reach("before_begin")
        # Kafka checks no generation when it is given none, as in aiokafka's own request.
        unfenced = read and read._replace(membership=Membership(-1, ""))
        written = await commit(self, records, read if fencing else unfenced)
        reach("after_commit")
        return written

    def wired_mark_committed(self, changes, next_offset):
        mark_committed(self, changes, next_offset)
        if changes and any(folder.glob("after_rocksdb.*")):
            self.store.flush()
            reach("after_rocksdb")

    Transactions.commit, Replica.mark_committed = wired_commit, wired_mark_committed
    Transactions._send_records = reach_before("before_records", Transactions._send_records)
    Transactions._send_offsets = reach_before("before_offsets", Transactions._send_offsets)
    Transactions._end = reach_before("before_commit", Transactions._end)
