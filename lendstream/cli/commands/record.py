from pathlib import Path
from typing import Annotated

from cyclopts import Parameter, validators

from lendstream.cli.options import DEFAULT_KAFKA, DEFAULT_LOGS, KafkaOptions, LogOptions


def run(
    *,
    out: Path,
    every: Annotated[float, Parameter(validator=validators.Number(gt=0, lte=3600))] = 30,
    follow: Annotated[bool, Parameter(negative="--no-follow")] = True,
    hold_days: Annotated[int | None, Parameter(validator=validators.Number(gte=0, lte=36_500))] = None,
    port: int | None = None,
    host: str = "127.0.0.1",
    kafka: KafkaOptions = DEFAULT_KAFKA,
    logs: LogOptions = DEFAULT_LOGS,
) -> None:
    """Write all inputs and outputs into a history, exactly once, so that they outlive Kafka's retention.

    Parameters
    ----------
    out
        A new folder, or one that this command has been writing.
    every
        Seconds between writes.
    follow
        Go on until stopped, or end at the topics' current ends.
    hold_days
        How long an erased person's applications and decisions are kept, from the decision. At first 762 (25 months),
        then as last set.
    port
        Serve /metrics and /healthz on this port.
    host
        The address for that port. Any but loopback needs a token in LENDSTREAM_TOKEN.
    """
    logs.set_up()
    from lendstream.http_server import Listener
    from lendstream.services.recorder.recorder import Recorder
    from lendstream.services.recorder.service import record
    from lendstream.services.runtime import run_until_stopped
    from lendstream.times import DAY_MS

    hold_ms = None if hold_days is None else hold_days * DAY_MS
    listener = None if port is None else Listener(host=host, port=port)
    with Recorder(kafka.settings(), out, hold_ms) as recorder:
        run_until_stopped(record(recorder, every if follow else None, listener))
