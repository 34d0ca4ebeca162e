from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Annotated

from cyclopts import Parameter, validators

from lendstream.cli.options import DEFAULT_KAFKA, DEFAULT_LOGS, KafkaOptions, LogOptions


def run(
    *,
    bundle: Path,
    data_dir: Path,
    config: Path | None = None,
    port: Annotated[int | None, Parameter(validator=validators.Number(gte=0, lte=65535))] = None,
    host: str = "127.0.0.1",
    standbys: Annotated[int, Parameter(validator=validators.Number(gte=0))] = 1,
    session_timeout: Annotated[int, Parameter(validator=validators.Number(gte=2, lte=900))] = 10,
    dead_letter: list[str] | None = None,
    accept_incomplete: bool = False,
    skip_lost_input: bool = False,
    kafka: KafkaOptions = DEFAULT_KAFKA,
    logs: LogOptions = DEFAULT_LOGS,
) -> None:
    """Score the events on Kafka, exactly once, until stopped. Start more workers to share the partitions.

    Parameters
    ----------
    bundle
        The folder that `lendstream train` wrote. It is deployed if it is new: not what this worker last started with.
    data_dir
        This worker's own folder for its RocksDB state. An empty one is filled from Kafka.
    config
        A TOML file with the policy and the engine's settings. If it is new, it is deployed to all workers.
    port
        Serve /metrics, /healthz and /readyz on this port.
    host
        The address to serve them on.
    standbys
        How many other workers keep a copy of each partition's state, ready to take over.
    session_timeout
        Seconds of silence after which a worker loses its partitions, and its open transaction is aborted.
    dead_letter
        Send the message at TOPIC:PARTITION:OFFSET (or FIRST-LAST) to dead letters unprocessed. May be repeated.
    accept_incomplete
        Start although the state lacks history that the bundle's features need. Scores name those features.
    skip_lost_input
        Go on although Kafka's retention deleted messages before they were read, or Kafka discarded a commit.
    """
    logs.set_up()
    # A stop is no failure, even during start-up.
    with suppress(KeyboardInterrupt), ExitStack() as stack:
        from lendstream.streams.worker.metrics import HostMetrics
        from lendstream.streams.worker.scoring import WorkerOptions, parse_set_aside, run_worker

        settings, metrics = kafka.settings(), HostMetrics()
        options = WorkerOptions(
            bundle=bundle,
            data_dir=data_dir,
            config=config,
            standbys=standbys,
            session_timeout_ms=session_timeout * 1000,
            set_aside=frozenset(place for text in dead_letter or () for place in parse_set_aside(text, settings)),
            accept_incomplete=accept_incomplete,
            skip_lost_input=skip_lost_input,
        )
        stack.enter_context(metrics.served(host, port))
        run_worker(settings, options, metrics)
