"""Real `lendstream worker` processes, and ways to wait for what they do."""

import re
import signal
import subprocess
import sys
import time
import urllib.error
import urllib.request

import pytest

PATIENCE_S = 120
EXCHANGE_HOPS = 3


def wait_until(condition, what, timeout_s=PATIENCE_S, every_s=0.05):
    """Returns the first true value of `condition()`. `what` may be a function, to describe a failure."""
    deadline = time.monotonic() + timeout_s
    while not (value := condition()):
        assert time.monotonic() < deadline, f"gave up waiting for {what() if callable(what) else what}"
        time.sleep(every_s)
    return value


def run_command(arguments, log_file):
    with log_file.open("wb") as log:
        return subprocess.Popen([sys.executable, "-m", "lendstream", *arguments], stdout=log, stderr=log)


class HostProcess:
    """A command that runs on the worker's host. Its standard error goes to a file beside its state folder."""

    def __init__(self, command, settings, data_dir, *arguments, launch=run_command):
        self.data_dir = data_dir
        self._log_file = data_dir.with_name(f"{data_dir.name}-{time.time_ns()}.log")
        self._log_file.parent.mkdir(parents=True, exist_ok=True)
        self._log_file.touch()
        command = [
            *(*command, "--broker", settings.broker, "--prefix", settings.prefix),
            *("--data-dir", data_dir, *arguments),
            *(() if "--port" in arguments else ("--port", 0)),
        ]
        self.process = launch(list(map(str, command)), self._log_file)

    @property
    def log(self):
        return self._log_file.read_text()

    @property
    def is_running(self):
        return self.process.poll() is None

    @property
    def port(self):
        return int(self.wait_for_log(r"/readyz on \S+:(\d+)")[1])

    def wait_for(self, condition, what):
        """Fails at once, with the log, if the worker exits first."""

        def check():
            was_running = self.is_running
            value = condition()
            assert value or was_running, f"the worker exited with {self.process.returncode}:\n{self.log}"
            return value

        return wait_until(check, lambda: f"{what}:\n{self.log}")

    def wait_for_log(self, pattern):
        return self.wait_for(lambda: re.search(pattern, self.log), f"{pattern!r} in the log")

    def wait_until_ready(self):
        self.wait_for_log("Ready")
        return self

    def get(self, path):
        """The status and the text of one of its endpoints."""
        direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        try:
            with direct.open(f"http://127.0.0.1:{self.port}{path}", timeout=PATIENCE_S) as response:
                return response.status, response.read().decode()
        except urllib.error.HTTPError as error:
            with error:
                return error.code, error.read().decode()

    def metric(self, name, **labels):
        """The sum of the samples that carry these labels."""
        from prometheus_client.parser import text_string_to_metric_families

        return sum(
            sample.value
            for family in text_string_to_metric_families(self.get("/metrics")[1])
            for sample in family.samples
            if sample.name == name and labels.items() <= sample.labels.items()
        )

    def wait(self):
        return self.process.wait(PATIENCE_S)

    def stop(self, stop_signal=signal.SIGTERM):
        """Returns the exit code."""
        self.process.send_signal(stop_signal)
        return self.wait()

    def kill(self):
        self.process.kill()
        self.process.wait()


class WorkerProcess(HostProcess):
    def __init__(self, settings, bundle, data_dir, *arguments, launch=run_command):
        super().__init__(["worker", "--bundle", bundle], settings, data_dir, *arguments, launch=launch)


@pytest.fixture
def start_worker(tmp_path):
    """`start_worker(settings, bundle_path, *arguments, name="a")`. Workers of one name share a state folder."""
    started = []

    def start(settings, bundle, *arguments, name="a", **options):
        started.append(WorkerProcess(settings, bundle, tmp_path / "workers" / name, *arguments, **options))
        return started[-1]

    yield start
    for worker in started:
        worker.kill()


@pytest.fixture(scope="session")
def eager_broker(tmp_path_factory):
    """A broker that compacts without delay, soon forgets a client's traffic, and creates any topic it is asked for."""
    from lendstream.simulator.broker import LocalBroker
    from tests.support.kafka import start_or_skip

    properties = {"log.cleaner.backoff.ms": 100, "quota.window.num": 2, "auto.create.topics.enable": "true"}
    broker = LocalBroker(tmp_path_factory.mktemp("kafka"), properties=properties)
    start_or_skip(broker)
    yield broker
    broker.kill()


def _uncommitted_reader(settings, topics):
    from lendstream.streams.reading import Reader

    return Reader(settings, topics, isolation_level="read_uncommitted")


def wait_until_processed(settings, *workers):
    """Until the group has committed all that the source topics hold. Fails at once if one of `workers` exits."""
    from lendstream.events.topics import SOURCE_TOPICS
    from lendstream.streams.connecting import open_admin
    from lendstream.streams.lag import committed_offsets

    with _uncommitted_reader(settings, SOURCE_TOPICS) as reader, open_admin(settings) as admin:

        def unprocessed():
            for worker in workers:
                assert worker.is_running, f"a worker exited with {worker.process.returncode}:\n{worker.log}"
            done = committed_offsets(admin, settings)
            return [partition for partition, span in ends.items() if span.stop > done.get(partition, 0)]

        # What one worker commits may be more work for another, but an event crosses between them only so often.
        for _ in range(EXCHANGE_HOPS + 1):
            ends = reader.extents()
            wait_until(lambda: not unprocessed(), lambda: "\n".join([str(unprocessed()), *(w.log for w in workers)]))
            if reader.extents() == ends:
                return


def committed(settings, topic):
    return list(each_committed(settings, topic))


def each_committed(settings, topic):
    """Every committed record of a topic, as kafka-python gives them, once the transactions now open have ended."""
    from lendstream.streams.reading import Reader

    with _uncommitted_reader(settings, [topic]) as ends, Reader(settings, [topic]) as reader:
        for batch in reader.read(ends.extents()):
            yield from batch


def write_feature_bundle(path, features):
    """A bundle with no models, which a worker loads quickly. `features` is the config's section, as a dict."""
    from lendstream.config.labels import LabelSettings
    from lendstream.models import bundle, manifest
    from lendstream.models.reference import Reference

    path.mkdir(parents=True)
    contents = bundle.Contents(
        features=features, labels=LabelSettings(), trained=[], trained_until_ms=0, notes=[], summary={}
    )
    (path / bundle.CONTENTS).write_text(contents.model_dump_json(by_alias=True))
    (path / bundle.REFERENCE).write_text(Reference().model_dump_json())
    manifest.seal(path)
    return path


def deploy(settings, bundle_path, config=None):
    """Publishes the bundle and makes it the champion, with no worker. Returns the deployment."""
    from lendstream.config import ServingConfig
    from lendstream.engine.deployment import Deployment
    from lendstream.models.bundle import Bundle
    from lendstream.streams.deployments import write_deployment

    bundle = Bundle.load(bundle_path)

    def change(log):
        if log.latest:
            return log.latest.promote(bundle, config, accept_incomplete=True)
        return Deployment.first(bundle, config or ServingConfig())

    return write_deployment(settings, change, bundle)
