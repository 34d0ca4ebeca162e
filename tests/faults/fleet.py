"""Two or three workers, and everything that can happen to them."""

import re
import signal
import time
from functools import partial
from itertools import count

import psutil
from kafka.admin import ConfigResource, ConfigResourceType

from lendstream.config.kafka import CHANGELOG
from lendstream.engine.state.keys import PROGRESS
from lendstream.streams.connecting import open_admin
from lendstream.streams.reading import Reader
from lendstream.streams.topics import check_topics
from tests.faults.launcher import STEPS, Forked, obey_orders, order_file
from tests.support.workers import WorkerProcess, wait_until

SESSION_TIMEOUT_S = 3
COMMITS = "lendstream_commit_duration_seconds_count"
RANDOM_TIME = "random_time"
FAULTS = (
    *(("kill", step) for step in (*STEPS, RANDOM_TIME)),
    *(("freeze", step) for step in (*STEPS[:5], RANDOM_TIME)),
    ("wipe",),
    ("join_or_leave",),
    ("join_or_leave",),
    ("restore_after_compaction",),
    ("restart_broker",),
    ("run_ahead",),
)


class Fleet:
    def __init__(self, broker, settings, bundle, folder, feed, random, standbys, fencing):
        self.workers = []
        self._broker, self._settings, self._folder, self._feed, self._random = broker, settings, folder, feed, random
        self._partitions = set(range(check_topics(settings).partition_count))
        self._names = (f"worker-{number}" for number in count())
        launch = partial(Forked, prepare=partial(obey_orders, folder, fencing))
        options = "--standbys", standbys, "--session-timeout", SESSION_TIMEOUT_S
        self._new_worker = lambda data_dir: WorkerProcess(settings, bundle, data_dir, *options, launch=launch)

    def __enter__(self):
        self._start()
        self._start()
        return self

    def __exit__(self, *_):
        for worker in self.workers:
            worker.kill()

    def suffer(self, fault):
        self._feed.allow()
        name, *arguments = fault
        getattr(self, f"_{name}")(*arguments)
        self._wait(lambda: self._feed.is_waiting, "the replay")
        self._check_all_run()

    def stop(self):
        for worker in self.workers:
            worker.process.send_signal(signal.SIGTERM)
        for worker in self.workers:
            assert worker.wait() == 0, worker.log

    def _kill(self, step):
        victim = self._hit(step, signal.SIGKILL, lambda worker: not worker.is_running)
        assert victim.wait() == -signal.SIGKILL, victim.log
        self.workers.remove(victim)
        if self._random.random() < 0.3:
            self._wait_for_takeover(self.workers)
        self._start(victim.data_dir)

    def _freeze(self, step):
        victim = self._hit(step, signal.SIGSTOP, lambda w: psutil.Process(w.process.pid).status() == "stopped")
        time.sleep(SESSION_TIMEOUT_S)
        self._wait_for_takeover([worker for worker in self.workers if worker is not victim])
        victim.process.send_signal(signal.SIGCONT)

    def _wipe(self):
        # The old folder stays aside, to be compared with the changelog at the end.
        self._pause()
        self._remove(self._random.choice(self.workers)).kill()
        self._start()

    def _join_or_leave(self):
        self._pause()
        if len(self.workers) == 2:
            self._start().wait_until_ready()
        else:
            leaver = self._remove(self._random.choice(self.workers).wait_until_ready())
            assert leaver.stop() == 0, leaver.log

    def _restore_after_compaction(self):
        with Reader(self._settings, [CHANGELOG], max_partition_fetch_bytes=2**16) as reader:
            before = self._wait(lambda: _first_progress_offset(reader), "a first commit")
            self._configure_changelog({"segment.ms": "500", "min.cleanable.dirty.ratio": "0"})
            self._wait(lambda: _first_progress_offset(reader) != before, "compaction", flowing=True)
        self._configure_changelog({"segment.ms": "3600000", "min.cleanable.dirty.ratio": "0.5"})
        for worker in list(self.workers):
            self._remove(worker).kill()
        self._start()
        self._start()

    def _restart_broker(self):
        # A worker that finds no broker when it starts says so and exits.
        for worker in self.workers:
            worker.wait_until_ready()
        self._pause()
        self._random.choice([self._broker.kill, self._broker.stop])()
        self._broker.start()
        # With no further fault to cause a rebalance, they must find their own way back.
        totals = {worker: worker.metric(COMMITS) for worker in self.workers}

        def is_back(worker):
            is_idle = not worker.metric("lendstream_partitions", role="active")
            return worker.get("/readyz")[0] == 200 and (is_idle or worker.metric(COMMITS) > totals[worker])

        self._wait(lambda: all(map(is_back, self.workers)), "commits after the broker's restart")

    def _run_ahead(self):
        with self._feed.delaying(self._random.choice(["activity", "activity", "applications", "outcomes"])):
            self._feed.allow()
            self._wait(lambda: self._feed.is_waiting, "the replay")
            self._kill(RANDOM_TIME)

    def _hit(self, step, stop_signal, is_hit):
        if step == RANDOM_TIME:
            self._pause()
            victim = self._random.choice(self.workers)
            victim.process.send_signal(stop_signal)
            return victim
        order_file(self._folder, step, stop_signal).touch()
        return self._wait(lambda: next(filter(is_hit, self.workers), None), f"a worker at {step}", flowing=True)

    def _wait(self, condition, what, flowing=False):
        """With `flowing`, events keep coming, ever more slowly so that a slow machine does not use them up."""
        topped_up_at, pause_s = time.monotonic(), 1

        def check():
            nonlocal topped_up_at, pause_s
            if flowing and self._feed.is_waiting and time.monotonic() > topped_up_at + pause_s:
                self._feed.lend_slice()
                topped_up_at, pause_s = time.monotonic(), pause_s * 1.5
            return condition()

        return wait_until(check, lambda: "\n".join([what, *(worker.log for worker in self.workers)]))

    def _wait_for_takeover(self, survivors):
        def owned():
            self._check_all_run()
            lists = [re.findall(r"Ready: active partitions ([^;]*);", worker.log)[-1:] for worker in survivors]
            return {int(number) for number in re.findall(r"\d+", str(lists))}

        self._wait(lambda: owned() == self._partitions, "a takeover")

    def _check_all_run(self):
        for worker in self.workers:
            assert worker.is_running, f"a worker exited by itself, with {worker.wait()}:\n{worker.log}"

    def _pause(self):
        time.sleep(self._random.uniform(0, 1.5))

    def _start(self, data_dir=None):
        self.workers.append(self._new_worker(data_dir or self._folder / next(self._names)))
        return self.workers[-1]

    def _remove(self, worker):
        self.workers.remove(worker)
        return worker

    def _configure_changelog(self, configs):
        topic = self._settings.changelog_topic
        with open_admin(self._settings) as admin:
            answer = admin.alter_configs([ConfigResource(ConfigResourceType.TOPIC, topic, configs)])
        assert answer["topic"][topic] == "OK", answer


def _first_progress_offset(reader):
    """Counted from 1, or 0 for none. Each commit writes this key again, so only compaction removes its first record."""
    batches = reader.read(reader.extents(reader.partitions[:1]))
    return next((record.offset + 1 for batch in batches for record in batch if record.key == PROGRESS), 0)
