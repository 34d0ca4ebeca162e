from pathlib import Path
from typing import Annotated

from cyclopts import Parameter, validators

from lendstream.cli.options import DEFAULT_KAFKA, DEFAULT_LOGS, KafkaOptions, LogOptions


def run(
    *,
    port: int = 8080,
    host: str = "127.0.0.1",
    wait: Annotated[float, Parameter(validator=validators.Number(gte=0, lte=60))] = 2,
    memory: str = "7d",
    page: str | None = None,
    mapping: Path | None = None,
    kafka: KafkaOptions = DEFAULT_KAFKA,
    logs: LogOptions = DEFAULT_LOGS,
) -> None:
    """Take events and applications over HTTP, and answer each application with its score.

    Parameters
    ----------
    port
        The port to listen on.
    host
        The address to listen on. Any but loopback needs a token in LENDSTREAM_TOKEN.
    wait
        Seconds to wait for a score before answering `pending`, unless the request has its own `?wait=`.
    memory
        How long a retry, a PATCH or a GET finds an application.
    page
        The URL of a monitor, whose page is then served on this port too.
    mapping
        Also take Segment's /v1/batch and /v1/track, for this mapping's table with `gateway = true`. Run `ingest` too.
    """
    logs.set_up()
    from lendstream.errors import UserError
    from lendstream.http_server import Listener
    from lendstream.services.gateway.api import serve_gateway
    from lendstream.services.runtime import run_until_stopped
    from lendstream.times import HOUR_MS, parse_duration

    try:
        memory_ms = parse_duration(memory)
    except ValueError as error:
        raise UserError(f"--memory: {error}") from None
    if memory_ms < HOUR_MS:
        raise UserError(f"--memory is {memory}; expected at least 1h, so that a retry finds its score.")
    run_until_stopped(serve_gateway(kafka.settings(), Listener(host=host, port=port), wait, memory_ms, page, mapping))
