"""A real, single-node Apache Kafka on loopback, for demos, tests and benchmarks."""

import base64
import fcntl
import os
import re
import shutil
import socket
import subprocess
import time
import uuid
from collections.abc import Mapping, Sequence
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Self

from lendstream._util.child_process import child_process
from lendstream._util.dirlock import lock_folder
from lendstream.errors import UserError

# Not 4.3 or 4.4, which can lose a commit when a lone broker restarts (KAFKA-20734).
KAFKA_VERSION = "4.1.2"
_JARS = "org.apache.kafka:kafka_2.13:{}+org.slf4j:slf4j-simple:1.7.36"
_OLDEST_JAVA = 17
LOOPBACK = "127.0.0.1"
QUICK_JVM = ("-Xmx512m", "-XX:+UseSerialGC", "-XX:TieredStopAtLevel=1", "-XX:-UsePerfData")
_START_TIMEOUT_S = 120
_STOP_TIMEOUT_S = 20

_PROPERTIES = {
    "process.roles": "broker,controller",
    "node.id": 1,
    "controller.listener.names": "CONTROLLER",
    "inter.broker.listener.name": "PLAINTEXT",
    "auto.create.topics.enable": "false",
    "group.initial.rebalance.delay.ms": 0,
    "group.min.session.timeout.ms": 1000,
    "offsets.topic.num.partitions": 1,
    "offsets.topic.replication.factor": 1,
    "transaction.state.log.num.partitions": 1,
    "transaction.state.log.replication.factor": 1,
    "transaction.state.log.min.isr": 1,
    "transaction.abort.timed.out.transaction.cleanup.interval.ms": 1000,
    "share.coordinator.state.topic.replication.factor": 1,
    "share.coordinator.state.topic.min.isr": 1,
    "log.cleaner.dedupe.buffer.size": 32 * 2**20,
    # After a kill, the restarted node may register only once its old session has run out.
    "broker.heartbeat.interval.ms": 500,
    "broker.session.timeout.ms": 6000,
    "num.network.threads": 2,
    "num.io.threads": 4,
}


def free_port() -> int:
    with socket.create_server((LOOPBACK, 0)) as listener:
        return int(listener.getsockname()[1])


def new_cluster_id() -> str:
    return base64.urlsafe_b64encode(uuid.uuid4().bytes).decode().rstrip("=")


class LocalBroker:
    """Keeps its topics in `data_dir` across restarts, and never outlives the process that started it."""

    def __init__(
        self,
        data_dir: Path,
        port: int | None = None,
        properties: Mapping[str, object] | None = None,
        *,
        listeners: Mapping[str, int] | None = None,
        jvm_options: Sequence[str] = QUICK_JVM,
        cluster_id: str | None = None,
    ) -> None:
        """`listeners` gives the ports of further security protocols, such as SASL_SSL.

        The nodes of a larger cluster share a `cluster_id`, and name one another in `properties`.
        """
        self.data_dir = data_dir.resolve()
        self.port = port or free_port()
        self.log_file = self.data_dir / "broker.log"
        self._listeners = {"PLAINTEXT": self.port, **(listeners or {})}
        self._properties = properties or {}
        self._jvm_options = jvm_options
        self._cluster_id = cluster_id or new_cluster_id()
        self._running = ExitStack()
        self.process: subprocess.Popen[bytes]

    def __enter__(self) -> Self:
        self.start()
        return self

    def __exit__(self, *_: object) -> None:
        self.stop()

    @property
    def address(self) -> str:
        return f"{LOOPBACK}:{self.port}"

    @property
    def pid(self) -> int:
        return self.process.pid

    def start(self) -> None:
        """Returns once the broker answers."""
        self._check_ports()
        java = [find_java(), *self._jvm_options, "-cp", kafka_class_path()]
        with ExitStack() as starting:
            starting.enter_context(lock_folder(self.data_dir, Path("broker.lock"), "broker"))
            properties_file = self._write_properties()
            if not (self.data_dir / "topics" / "meta.properties").exists():
                arguments = ["format", f"--cluster-id={self._cluster_id}", "--config", properties_file]
                if self._spawn(starting, [*java, "kafka.tools.StorageTool", *arguments]).wait():
                    raise self._failure("could not format its folder")
            self.process = self._spawn(starting, [*java, "kafka.Kafka", properties_file])
            self._wait_until_started()
            self._running = starting.pop_all()

    def wait(self) -> None:
        """Blocks while the broker runs. It has no reason to end by itself, so that is an error."""
        self.process.wait()
        raise self._failure("stopped")

    def stop(self) -> None:
        with self._running, suppress(subprocess.TimeoutExpired):
            self.process.terminate()
            self.process.wait(_STOP_TIMEOUT_S)

    def kill(self) -> None:
        self._running.close()

    def _check_ports(self) -> None:
        for port in self._listeners.values():
            try:
                socket.create_server((LOOPBACK, port)).close()
            except OSError as error:
                reason = os.strerror(error.errno or 0)
                raise UserError(f"cannot listen on port {port}: {reason}. Choose another --port.") from None

    def _write_properties(self) -> str:
        controller_port = free_port()
        listeners = ",".join(f"{protocol}://{LOOPBACK}:{port}" for protocol, port in self._listeners.items())
        properties = {
            **_PROPERTIES,
            "listeners": f"{listeners},CONTROLLER://{LOOPBACK}:{controller_port}",
            "advertised.listeners": listeners,
            "listener.security.protocol.map": "CONTROLLER:PLAINTEXT," + ",".join(f"{p}:{p}" for p in self._listeners),
            "controller.quorum.voters": f"1@{LOOPBACK}:{controller_port}",
            # Relative, since a properties file would misread a path with commas or accents.
            "log.dirs": "topics",
            **self._properties,
        }
        path = self.data_dir / "server.properties"
        path.write_text("".join(f"{key}={value}\n" for key, value in properties.items()))
        return path.name

    def _spawn(self, stack: ExitStack, command: list[str]) -> subprocess.Popen[bytes]:
        with self.log_file.open("wb") as log:
            return stack.enter_context(child_process(command, stdout=log, stderr=log, cwd=self.data_dir))

    def _wait_until_started(self) -> None:
        deadline = time.monotonic() + _START_TIMEOUT_S
        while b"Kafka Server started" not in self.log_file.read_bytes():
            if self.process.poll() is not None or time.monotonic() > deadline:
                raise self._failure("did not start")
            time.sleep(0.05)

    def _failure(self, what: str) -> UserError:
        causes = re.findall(r"^.*(?:Exception|Error)\b.*$", self.log_file.read_text(errors="replace"), re.MULTILINE)
        return UserError(f"Kafka {what}{f' ({causes[-1][:300]})' if causes else ''}. See {self.log_file}.")


def find_java() -> str:
    remedy = "Install one, for example with `apt install default-jre-headless` or `brew install openjdk`."
    if not (java := shutil.which("java")):
        raise UserError(f"Kafka needs Java {_OLDEST_JAVA} or later, and there is no `java` on the PATH. {remedy}")
    banner = subprocess.run([java, "-version"], capture_output=True, text=True).stderr
    version = re.search(r'version "(?:1\.)?([0-9]+)', banner)
    if not version or int(version[1]) < _OLDEST_JAVA:
        found = version[1] if version else "not working"
        raise UserError(f"Kafka needs Java {_OLDEST_JAVA} or later, and {java} is {found}. {remedy}")
    return java


def kafka_class_path(jars: str | None = None) -> str:
    """Downloads the jars once. By default they are the broker's: Apache's own, 45 MB."""
    import jgo

    lock_file = Path.home() / ".cache" / "lendstream-kafka.lock"
    lock_file.parent.mkdir(exist_ok=True)
    with lock_file.open("w") as lock:
        # Two first starts at once would each see the other's half-written jars.
        fcntl.flock(lock, fcntl.LOCK_EX)
        try:
            return ":".join(map(str, jgo.build(jars or _JARS.format(KAFKA_VERSION)).all_jars))
        except (OSError, RuntimeError) as error:
            raise UserError(f"cannot download Apache Kafka: {error}. The first start needs the network.") from None
