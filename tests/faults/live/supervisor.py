"""Runs the workers and the services, with their default options, and starts again any that has ended."""

import asyncio
import re
import signal
import time
from contextlib import asynccontextmanager
from itertools import count

from lendstream.simulator.broker import LOOPBACK, free_port
from tests.faults.launcher import Forked
from tests.support.kafka import kafka_arguments
from tests.support.workers import PATIENCE_S

SERVICES = "gateway", "dispatch", "record"


async def until(condition, what):
    deadline = time.monotonic() + PATIENCE_S
    while not condition():
        assert time.monotonic() < deadline, f"gave up waiting for {what}"
        await asyncio.sleep(0.1)


class Supervised:
    def __init__(self, name, arguments, folder, prepare):
        self.name = name
        # The logs of the runs that ended by themselves once they were ready.
        self.crashes = []
        # The wall times between which it was stopped by SIGSTOP.
        self.freezes = []
        self._arguments, self._folder, self._prepare = list(map(str, arguments)), folder, prepare
        self.start()

    @property
    def is_ready(self):
        log = self._log_file.read_text()
        return "Ready" in log or "Ctrl-C" in log

    def start(self):
        self._log_file = self._folder / f"{self.name}-{time.time_ns()}.log"
        self._log_file.touch()
        self._process, self._is_wanted = Forked(self._arguments, self._log_file, self._prepare), True

    def restart_if_ended(self):
        if self._is_wanted and self._process.poll() is not None:
            # One that cannot reach Kafka when it starts is meant to say so and exit.
            if self.is_ready or not re.search("^error: .*Kafka at", self._log_file.read_text(), re.MULTILINE):
                self.crashes.append(f"{self._log_file}: {self._log_file.read_text()[-400:]}")
            self.start()

    async def wait_until_ready(self):
        await until(lambda: self.is_ready, f"{self._log_file.name} to be ready")

    async def stop(self, stop_signal=signal.SIGKILL):
        self._is_wanted = False
        self._process.send_signal(stop_signal)
        await until(lambda: self._process.poll() is not None, f"{self._log_file.name} to stop")

    async def freeze(self, seconds):
        process, began = self._process, time.time()
        process.send_signal(signal.SIGSTOP)
        await asyncio.sleep(seconds)
        process.send_signal(signal.SIGCONT)
        self.freezes.append((began, time.time()))


class Supervisor:
    """`prepare` runs in each process before its command."""

    def __init__(self, settings, folder, bundle, config, webhook_url, prepare=None):
        self.history = folder / "history"
        self.gateway_url = f"http://{LOOPBACK}:{(port := free_port())}"
        self.everyone, self.workers = [], []
        self._settings, self._folder, self._prepare, self._numbers = settings, folder, prepare, count()
        self._worker_options = "--bundle", bundle, "--config", config, "--port", 0
        options = ("--port", port), ("--url", webhook_url), ("--out", self.history)
        self.services = {name: self._start(name, name, *own) for name, own in zip(SERVICES, options, strict=True)}

    def add_worker(self):
        name = f"worker-{next(self._numbers)}"
        self.workers.append(self._start(name, "worker", "--data-dir", self._folder / name, *self._worker_options))
        return self.workers[-1]

    @asynccontextmanager
    async def running(self):
        watching = asyncio.create_task(self._watch())
        try:
            self.add_worker()
            self.add_worker()
            await asyncio.gather(*(each.wait_until_ready() for each in self.everyone))
            yield
        finally:
            watching.cancel()
            await asyncio.gather(*(each.stop() for each in self.everyone))

    def _start(self, name, *arguments):
        arguments = *arguments, *kafka_arguments(self._settings)
        self.everyone.append(Supervised(name, arguments, self._folder, self._prepare))
        return self.everyone[-1]

    async def _watch(self):
        while True:
            await asyncio.sleep(1)
            for each in self.everyone:
                each.restart_if_ended()
