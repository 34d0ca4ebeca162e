"""Streams the demo's applicants through either host, and shows the results."""

import os
import shlex
import sys
import threading
import webbrowser
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from typing import TypeVar

from pydantic import BaseModel

from lendstream._util.progress import notice
from lendstream.cli.demo import results
from lendstream.cli.demo.lender import DemoLender
from lendstream.cli.stack import StackOptions, running_stack
from lendstream.events import CreditScore, DropoffScore, Intervention, topics
from lendstream.http_server import Listener
from lendstream.services.monitor.hosts import replay_page
from lendstream.simulator.broker import free_port
from lendstream.simulator.kafka_replay import publish_history
from lendstream.simulator.local_replay import replay_in_process
from lendstream.streams.subscriber import Subscriber

Output = TypeVar("Output", bound=BaseModel)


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
    notice("3. Starting Kafka and the services, as `lendstream up` does.")
    # The environment may hold a real cluster's settings.
    environment = {name: value for name, value in os.environ.items() if not name.startswith("LENDSTREAM_")}
    options = StackOptions(
        bundle=lender.bundle_path,
        config=lender.config_path,
        data_dir=lender.folder / "stack",
        listener=Listener(port=free_port(), token=""),
        environment=environment | {"LENDSTREAM_LOG_LEVEL": "warning"},
    )
    with ExitStack() as running:
        running.callback(notice, "The services and the broker have stopped.")
        stack = running.enter_context(running_stack(options))
        settings, url = stack.settings, options.listener.url
        if at_terminal:
            webbrowser.open(url)
        notice(f"4. Streaming through Kafka at {settings.broker}. The page is at {url}. Ctrl-C stops everything.")
        stop = threading.Event()
        speed = (lender.traffic.complete_until_ms - lender.traffic.start_ms) / 1000 / seconds
        pool = running.enter_context(ThreadPoolExecutor(2))
        running.callback(stop.set)
        pool.submit(stack.supervise, stop)
        publishing = pool.submit(publish_history, lender.traffic, settings, speed, False, stop)
        publishing.add_done_callback(lambda done: notice(f"error: {done.exception()}") if done.exception() else None)
        for score in running.enter_context(Subscriber(CreditScore, settings)):
            print(results.credit_line(score), *(reason.text for reason in score.reasons[:1]), flush=True)
