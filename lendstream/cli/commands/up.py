import os
import threading
from contextlib import suppress
from pathlib import Path
from typing import Annotated

from cyclopts import Parameter, validators

from lendstream.cli.options import DEFAULT_KAFKA, DEFAULT_LOGS, KafkaOptions, LogOptions


def run(
    *,
    bundle: Path,
    data_dir: Path,
    config: Path | None = None,
    mapping: Path | None = None,
    port: Annotated[int, Parameter(validator=validators.Number(gte=0, lte=65535))] = 8080,
    host: str = "127.0.0.1",
    warm: list[Path] | None = None,
    workers: Annotated[int, Parameter(validator=validators.Number(gte=1, lte=64))] = 1,
    partitions: Annotated[int | None, Parameter(validator=validators.Number(gte=1, lte=1024))] = None,
    webhook: Annotated[str | None, Parameter(env_var="LENDSTREAM_WEBHOOK_URL")] = None,
    kafka_port: Annotated[int | None, Parameter(validator=validators.Number(gte=1, lte=65535))] = None,
    kafka: KafkaOptions = DEFAULT_KAFKA,
    logs: LogOptions = DEFAULT_LOGS,
) -> None:
    """Run the whole stack on this machine until stopped, and start again any part that dies.

    It creates the topics, and runs the workers, the gateway, the recorder and the monitor. With neither --broker nor
    LENDSTREAM_BROKER it also runs a local Kafka, which needs Java 17 or later.

    Parameters
    ----------
    bundle
        The folder that `lendstream train` wrote.
    data_dir
        The folder for all that the stack keeps. A second start goes on from it.
    config
        A TOML file with the policy.
    mapping
        Also run `ingest` with this mapping. Its topics must exist, unless its tables take the gateway's messages.
    port
        The port of both the page and the gateway. 0 takes any free one.
    host
        The address for that port. Any but loopback needs a token in LENDSTREAM_TOKEN.
    warm
        A history to fill the workers' windows from, unless an earlier start did. May be repeated.
    workers
        How many workers to run.
    partitions
        For new topics: the most workers that can ever share the load. Default: 4.
    webhook
        Also run the dispatcher, which posts interventions to this URL, signed with LENDSTREAM_WEBHOOK_SECRET.
    kafka_port
        The local Kafka's port. Default: any free one.
    """
    logs.set_up()
    # A stop is no failure, even during start-up.
    with suppress(KeyboardInterrupt):
        from lendstream._util.terminal import text_table
        from lendstream.cli.stack import StackOptions, running_stack
        from lendstream.config import load_config
        from lendstream.errors import UserError
        from lendstream.history.reader import History
        from lendstream.http_server import Listener
        from lendstream.models import manifest
        from lendstream.simulator.broker import free_port

        settings = kafka.settings()
        if kafka.names_broker() and kafka_port:
            raise UserError("--kafka-port is for a local Kafka, but --broker or LENDSTREAM_BROKER names another.")
        # These mistakes need not wait for Kafka to start.
        manifest.verify(bundle)
        load_config(config)
        if warm:
            History.open(*warm)
        # At `info`, each service would announce its own address.
        level = "warning" if logs.log_level == "info" else logs.log_level
        options = StackOptions(
            bundle=bundle,
            data_dir=data_dir,
            config=config,
            mapping=mapping,
            listener=Listener(host=host, port=port or free_port()),
            kafka=settings if kafka.names_broker() else None,
            kafka_port=kafka_port,
            prefix=settings.prefix,
            workers=workers,
            partitions=partitions,
            warm=warm or (),
            webhook=webhook,
            environment=os.environ | {"LENDSTREAM_LOG_LEVEL": level, "LENDSTREAM_LOG_FORMAT": logs.log_format},
        )
        with running_stack(options) as stack:
            url = options.listener.url
            places = [
                ("Page", f"{url}/"),
                ("Gateway", f"{url}/applications, described by {url}/openapi.json"),
                ("Kafka", f"--broker {stack.settings.broker} --prefix {stack.settings.prefix}"),
                ("History", str(data_dir / "history")),
                *((f"Metrics of {service.name}", f"{service.url}/metrics") for service in stack.services),
            ]
            print(
                text_table("Lendstream is up. Ctrl-C stops it.", ("what", "where"), places, text_columns=2), flush=True
            )
            stack.supervise(threading.Event())
