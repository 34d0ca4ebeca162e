"""Streams the demo's applicants through either host, and shows the results."""

import os
import shlex
import subprocess
import sys
import threading
import webbrowser
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import TypeVar

from pydantic import BaseModel

from lendstream._util.progress import notice
from lendstream.cli.demo import results
from lendstream.cli.demo.lender import DemoLender
from lendstream.config.kafka import KafkaSettings
from lendstream.events import CreditScore, DropoffScore, Intervention, topics
from lendstream.http_server import Listener
from lendstream.services.monitor.hosts import live_page, replay_page
from lendstream.simulator.broker import LocalBroker
from lendstream.simulator.kafka_replay import publish_history
from lendstream.simulator.local_replay import replay_in_process
from lendstream.streams.subscriber import Subscriber
from lendstream.streams.topics import ensure_topics

Output = TypeVar("Output", bound=BaseModel)
_STOP_TIMEOUT_S = 20


def in_process(lender: DemoLender, at_terminal: bool) -> None:
    notice("3. Replaying the new applicants through the engine.")
    outputs = lender.folder / "outputs"
    replay_in_process(lender.traffic, lender.bundle, lender.config, outputs)

    def read(topic: str, schema: type[Output]) -> list[Output]:
        return list(map(schema.model_validate_json, (outputs / f"{topic}.jsonl").read_bytes().splitlines()))

    print("\n" + results.credit_examples(read(topics.CREDIT_SCORES, CreditScore)))
    print("\n" + results.journey_example(read(topics.DROPOFF_SCORES, DropoffScore)))
    print("\n" + results.intervention_summary(read(topics.INTERVENTIONS, Intervention)) + "\n", flush=True)
    notice(f"The data is synthetic. Everything is in {lender.folder}; the models' report is bundle/report.html.")
    if not at_terminal:
        places = "--history", lender.traffic.path, "--outputs", outputs, "--bundle", lender.bundle_path
        notice(f"To see it on a page: lendstream monitor {shlex.join(map(str, places))}")
        return
    with replay_page(lender.traffic, outputs, lender.bundle, Listener(port=0)) as url:
        webbrowser.open(url)
        notice(f"The page is at {url}. Press Enter to end the demo.")
        sys.stdin.readline()


def on_kafka(lender: DemoLender, at_terminal: bool, seconds: float) -> None:
    """Until Ctrl-C."""
    notice("3. Starting Kafka and a worker.")
    with ExitStack() as stack:
        stack.callback(notice, "The worker and the broker have stopped.")
        broker = stack.enter_context(LocalBroker(lender.folder / "kafka"))
        # Not from the environment, which may hold a real cluster's settings.
        settings = KafkaSettings.model_construct(broker=broker.address)
        ensure_topics(settings)
        stack.enter_context(_worker(lender, settings))
        url = stack.enter_context(live_page(settings, lender.bundle, lender.folder / "monitor", Listener(port=0)))
        if at_terminal:
            webbrowser.open(url)
        notice(f"4. Streaming through Kafka at {broker.address}. The page is at {url}. Ctrl-C stops everything.")
        stop = threading.Event()
        speed = (lender.traffic.complete_until_ms - lender.traffic.start_ms) / 1000 / seconds
        publisher = threading.Thread(target=publish_history, args=(lender.traffic, settings, speed, False, stop))
        publisher.start()
        stack.callback(publisher.join)
        stack.callback(stop.set)
        for score in stack.enter_context(Subscriber(CreditScore, settings)):
            print(results.credit_line(score), *(reason.text for reason in score.reasons[:1]), flush=True)


@contextmanager
def _worker(lender: DemoLender, settings: KafkaSettings) -> Iterator[None]:
    places = "--bundle", lender.bundle_path, "--config", lender.config_path, "--data-dir", lender.folder / "worker"
    environment = {name: value for name, value in os.environ.items() if not name.startswith("LENDSTREAM_")}
    command = [sys.executable, "-m", "lendstream", "worker", "--broker", settings.broker, *map(str, places)]
    with subprocess.Popen(command, env=environment) as process:
        try:
            yield
        finally:
            process.terminate()
            process.wait(_STOP_TIMEOUT_S)
