from contextlib import suppress
from pathlib import Path
from typing import Annotated

from cyclopts import Parameter, validators


def run(
    *,
    port: Annotated[int, Parameter(validator=validators.Number(gte=1, lte=65535))] = 9092,
    data_dir: Path = Path("kafka-data"),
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
    from lendstream._util.progress import notice
    from lendstream.simulator.broker import LocalBroker

    notice("Starting Apache Kafka...")
    with LocalBroker(data_dir, port) as broker, suppress(KeyboardInterrupt):
        notice(f"Kafka is ready at {broker.address}, with its log in {broker.log_file}. Ctrl-C stops it.")
        broker.wait()
