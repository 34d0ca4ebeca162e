import os
import tempfile
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Annotated

from cyclopts import Parameter, validators

from lendstream.cli.options import DEFAULT_KAFKA, DEFAULT_LOGS, KafkaOptions, LogOptions


def run(
    mapping: Path,
    /,
    *,
    data_dir: Path | None = None,
    schema_registry: Annotated[str | None, Parameter(env_var="LENDSTREAM_SCHEMA_REGISTRY")] = None,
    port: Annotated[int | None, Parameter(validator=validators.Number(gte=0, lte=65535))] = None,
    host: str = "127.0.0.1",
    standbys: Annotated[int, Parameter(validator=validators.Number(gte=0))] = 1,
    session_timeout: Annotated[int, Parameter(validator=validators.Number(gte=2, lte=900))] = 10,
    skip_lost_input: bool = False,
    kafka: KafkaOptions = DEFAULT_KAFKA,
    logs: LogOptions = DEFAULT_LOGS,
) -> None:
    """Turn your own topics into input events, exactly once, until stopped. Start more to share the partitions.

    Parameters
    ----------
    mapping
        The mapping that `lendstream import` reads. Its tables that have a `topic` are ingested.
    data_dir
        This process's own folder for its RocksDB state. Without it, each start fills a temporary one from Kafka.
    schema_registry
        The URL of the registry for Avro, JSON Schema and Protobuf. USER:PASSWORD goes in
        LENDSTREAM_SCHEMA_REGISTRY_CREDENTIALS.
    port
        Serve /metrics, /healthz and /readyz on this port.
    host
        The address to serve them on.
    standbys
        How many other processes keep a copy of the state, ready to take over.
    session_timeout
        Seconds of silence after which a process loses its partitions, and its open transaction is aborted.
    skip_lost_input
        Go on although Kafka's retention deleted messages before they were read.
    """
    logs.set_up()
    # A stop is no failure, even during start-up.
    with suppress(KeyboardInterrupt), ExitStack() as stack:
        from lendstream.config import read_toml
        from lendstream.history.mapping.schema import Mapping
        from lendstream.services.ingest.service import run_ingest
        from lendstream.streams.worker.host import HostOptions
        from lendstream.streams.worker.metrics import HostMetrics

        settings, metrics, registry = kafka.settings(), HostMetrics(), None
        if schema_registry:
            from lendstream.services.ingest.schema_registry import SchemaRegistry

            registry = SchemaRegistry(schema_registry, os.environ.get("LENDSTREAM_SCHEMA_REGISTRY_CREDENTIALS"))
        options = HostOptions(
            standbys=standbys, session_timeout_ms=session_timeout * 1000, skip_lost_input=skip_lost_input
        )
        data_dir = data_dir or Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="lendstream-")))
        stack.enter_context(metrics.served(host, port))
        run_ingest(settings, read_toml(mapping, Mapping), data_dir, registry, options, metrics)
