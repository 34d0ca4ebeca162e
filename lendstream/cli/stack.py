"""Runs every service as a child process, on one folder, and starts again whichever dies."""

import logging
import os
import subprocess
import sys
import threading
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path

import httpx

from lendstream._util.child_process import child_process
from lendstream._util.dirlock import lock_folder
from lendstream.config import read_toml
from lendstream.config.kafka import KafkaSettings
from lendstream.errors import UserError
from lendstream.history.mapping import schema
from lendstream.http_server import Listener
from lendstream.simulator.broker import LOOPBACK, LocalBroker, free_port
from lendstream.streams.connecting import wait_for_group_coordinator
from lendstream.streams.topics import ensure_topics

log = logging.getLogger(__name__)

_TICK_S = 0.2
_STOP_TIMEOUT_S = 20
# The wait before a restart doubles up to this. A part that has run for this long starts with a short one again.
_LONGEST_WAIT_S = 60


@dataclass(frozen=True, kw_only=True)
class StackOptions:
    bundle: Path
    data_dir: Path
    listener: Listener
    config: Path | None = None
    mapping: Path | None = None
    # None starts a local broker, on `kafka_port` or any free one.
    kafka: KafkaSettings | None = None
    kafka_port: int | None = None
    prefix: str = "lendstream"
    workers: int = 1
    partitions: int | None = None
    warm: Sequence[Path] = ()
    webhook: str | None = None
    # What the services inherit.
    environment: Mapping[str, str] = field(default_factory=os.environ.copy, repr=False)


class Service:
    """One `lendstream` command in a child process. It is ready once `probe` answers on its port."""

    def __init__(
        self, name: str, arguments: Sequence[object], listener: Listener, probe: str, environment: Mapping[str, str]
    ) -> None:
        self.name, self.url, self.probe = name, listener.url, listener.url + probe
        place = "--host", listener.host, "--port", listener.port
        self._command = [sys.executable, "-m", "lendstream", *map(str, (*arguments, *place))]
        self._environment = environment
        self._running = ExitStack()
        self.process: subprocess.Popen[bytes]

    def start(self, *options: str) -> None:
        self.process = self._running.enter_context(child_process([*self._command, *options], env=self._environment))

    def wait(self) -> None:
        with suppress(subprocess.TimeoutExpired):
            self.process.wait(_STOP_TIMEOUT_S)

    def kill(self) -> None:
        self._running.close()


@dataclass
class _Restarts:
    """When one part may be started again."""

    started_at: float = field(default_factory=time.monotonic)
    wait_s: float = 0
    due_at: float | None = None


class Stack:
    """The running services. One thread uses it."""

    def __init__(self, settings: KafkaSettings, services: list[Service], broker: LocalBroker | None) -> None:
        self.settings, self.services = settings, services
        self._parts: dict[str, Service | LocalBroker] = {"Kafka": broker} if broker else {}
        self._parts |= {service.name: service for service in services}
        self._restarts = {name: _Restarts() for name in self._parts}

    def wait_until_ready(self) -> None:
        """A part that stops this early would only do so again, so that is an error."""
        waiting = self.services
        with httpx.Client(trust_env=False) as client:
            while waiting := [service for service in waiting if not _answers(client, service.probe)]:
                for name, part in self._parts.items():
                    if part.process.poll() is not None:
                        raise UserError(f"{name} stopped while the stack was starting. Its own error is above.")
                time.sleep(_TICK_S)

    def supervise(self, stop: threading.Event) -> None:
        while not stop.wait(_TICK_S):
            self._restart_stopped()

    def _restart_stopped(self) -> None:
        for name, part in self._parts.items():
            restarts, now = self._restarts[name], time.monotonic()
            if restarts.due_at is None and (code := part.process.poll()) is not None:
                part.kill()
                was_steady = now - restarts.started_at > _LONGEST_WAIT_S
                restarts.wait_s = 1 if was_steady else min(_LONGEST_WAIT_S, max(1, 2 * restarts.wait_s))
                restarts.due_at = now + restarts.wait_s
                log.warning("%s stopped with status %d. It starts again in %d s.", name, code, restarts.wait_s)
            elif restarts.due_at is not None and now >= restarts.due_at:
                restarts.started_at, restarts.due_at = now, None
                try:
                    part.start()
                except UserError as error:
                    log.error("%s", error)


@contextmanager
def running_stack(options: StackOptions) -> Iterator[Stack]:
    """Yields once every service is ready. Leaving the block stops them all, and then a local broker."""
    options.listener.bind().close()
    with ExitStack() as running:
        running.enter_context(lock_folder(options.data_dir, Path("stack.lock"), "stack"))
        broker, settings = None, options.kafka
        if settings is None:
            log.info("Starting Apache Kafka...")
            broker = running.enter_context(LocalBroker(options.data_dir / "kafka", options.kafka_port))
            # Not from the environment, which may hold a real cluster's TLS and SASL settings.
            settings = KafkaSettings.model_construct(broker=broker.address, prefix=options.prefix)
        partitions = ensure_topics(settings, options.partitions).partition_count
        if options.workers > partitions:
            raise UserError(
                f"--workers is {options.workers}, but the topics have {partitions} partitions, and each worker needs "
                "one. New topics take their count from --partitions."
            )
        wait_for_group_coordinator(settings)
        services = _services(options, settings)
        log.info("Starting %s...", ", ".join(service.name for service in services))
        for service in services:
            service.start()
            running.callback(service.kill)
        running.callback(_stop, services)
        stack = Stack(settings, services, broker)
        stack.wait_until_ready()
        if options.warm:
            _warm_once(options.warm, settings, options.data_dir / "warmed.txt")
        yield stack


def _services(options: StackOptions, settings: KafkaSettings) -> list[Service]:
    """In the order in which they are stopped: what takes events in comes first, and what records them last."""
    environment = dict(options.environment)
    if options.kafka is None:
        for name in KafkaSettings.model_fields:
            environment.pop(f"LENDSTREAM_{name.upper()}", None)
    environment |= {"LENDSTREAM_BROKER": settings.broker, "LENDSTREAM_PREFIX": settings.prefix}
    # Not as an option, since a URL may hold a secret.
    environment |= {"LENDSTREAM_WEBHOOK_URL": options.webhook} if options.webhook else {}

    def service(name: str, *arguments: object, probe: str = "/healthz") -> Service:
        return Service(name, arguments, Listener(host=LOOPBACK, port=free_port()), probe, environment)

    folder, bundle = options.data_dir, ("--bundle", options.bundle)
    serving = (*bundle, "--config", options.config) if options.config else bundle
    monitor = service("monitor", "monitor", *bundle, "--data-dir", folder / "monitor")
    workers = [f"worker-{number + 1}" for number in range(options.workers)]
    gateway: list[object] = ["gateway", "--page", monitor.url]
    ingest = []
    if mapping := options.mapping:
        ingest = [service("ingest", "ingest", mapping, "--data-dir", folder / "ingest", probe="/readyz")]
        if any(table.gateway for table in read_toml(mapping, schema.Mapping).tables.values()):
            gateway += ["--mapping", mapping]
    return [
        Service("gateway", gateway, options.listener, "/healthz", environment),
        *ingest,
        *(service(name, "worker", *serving, "--data-dir", folder / name, probe="/readyz") for name in workers),
        *([service("dispatcher", "dispatch")] if options.webhook else []),
        monitor,
        service("recorder", "record", "--out", folder / "history"),
    ]


def _answers(client: httpx.Client, url: str) -> bool:
    try:
        return client.get(url).is_success
    except httpx.TransportError:
        return False


def _stop(services: Sequence[Service]) -> None:
    log.info("Stopping...")
    for service in services:
        service.process.terminate()
        service.wait()
    # One more round, so that the history holds the last seconds too.
    if (recorder := services[-1]).process.returncode == 0:
        recorder.start("--no-follow")
        recorder.wait()


def _warm_once(paths: Sequence[Path], settings: KafkaSettings, marker: Path) -> None:
    """`marker` remembers what was published whole, so that a second start does not publish it again."""
    from lendstream.history.reader import History
    from lendstream.history.slices import count_rows
    from lendstream.simulator.kafka_replay import publish_history

    history = History.open(*paths)
    identity = f"{count_rows(history)} events from {history.start_ms} until {history.complete_until_ms}\n"
    if not marker.exists() or marker.read_text() != identity:
        log.info("Warming the workers from the history. Applications are pending until they have read it.")
        publish_history(history, settings, warm=True)
        marker.write_text(identity)
