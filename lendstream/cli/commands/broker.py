import logging
from contextlib import suppress
from pathlib import Path
from typing import Annotated

from cyclopts import Parameter, validators

from lendstream.cli.options import DEFAULT_LOGS, LogOptions

log = logging.getLogger(__name__)


def run(
    *,
    port: Annotated[int, Parameter(validator=validators.Number(gte=1, lte=65535))] = 9092,
    data_dir: Path = Path("kafka-data"),
    logs: LogOptions = DEFAULT_LOGS,
) -> None:
    """Run a local Apache Kafka on loopback until stopped.

    It needs Java 17 or later, and downloads Kafka's own jars (45 MB) the first time.

    Parameters
    ----------
    port
        The port to listen on, at 127.0.0.1.
    data_dir
        The folder that keeps the topics between runs.
    """
    logs.set_up()
    from lendstream.simulator.broker import LocalBroker

    log.info("Starting Apache Kafka...")
    with LocalBroker(data_dir, port) as broker, suppress(KeyboardInterrupt):
        log.info("Kafka is ready at %s, with its log in %s. Ctrl-C stops it.", broker.address, broker.log_file)
        broker.wait()
