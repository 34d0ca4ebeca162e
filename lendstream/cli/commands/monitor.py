import logging
import threading
from contextlib import suppress
from pathlib import Path
from typing import Annotated

from cyclopts import Parameter, validators

from lendstream.cli.options import DEFAULT_KAFKA, DEFAULT_LOGS, KafkaOptions, LogOptions


def run(
    *,
    bundle: Path,
    data_dir: Path | None = None,
    history: list[Path] | None = None,
    outputs: Path | None = None,
    port: int = 8700,
    host: str = "127.0.0.1",
    max_rows: Annotated[int | None, Parameter(validator=validators.Number(gte=1000))] = None,
    kafka: KafkaOptions = DEFAULT_KAFKA,
    logs: LogOptions = DEFAULT_LOGS,
) -> None:
    """Watch drift and accuracy, and serve the live page and /metrics, until stopped.

    Parameters
    ----------
    bundle
        The workers' --bundle. One that is promoted later is fetched from Kafka.
    data_dir
        On Kafka: the monitor's own folder, which carries its cohorts across restarts.
    history
        In place of Kafka: a history that was replayed in process. May be repeated.
    outputs
        In place of Kafka: the folder that the replay wrote.
    port
        The page's port. 0 takes any free one.
    host
        The address to listen on. Any but loopback needs a token in LENDSTREAM_TOKEN.
    max_rows
        The most rows to store, beyond which only a sample of the earlier applicants is kept. Default: 2,000,000.
    """
    logs.set_up()
    from lendstream.errors import UserError

    on_kafka = not (history or outputs)
    if not (data_dir if on_kafka else history and outputs and not (data_dir or kafka.broker)):
        raise UserError("give either --data-dir, to follow Kafka, or --history and --outputs, to show a replay.")
    # A stop is no failure, even during start-up.
    with suppress(KeyboardInterrupt):
        from lendstream.history.reader import History
        from lendstream.http_server import Listener
        from lendstream.models.bundle import Bundle
        from lendstream.services.monitor.hosts import live_page, replay_page
        from lendstream.services.monitor.trimming import DEFAULT_MAX_ROWS

        listener, loaded, failed = Listener(host=host, port=port), Bundle.load(bundle), threading.Event()
        max_rows = max_rows or DEFAULT_MAX_ROWS
        if data_dir:
            page = live_page(kafka.settings(), loaded, data_dir, listener, max_rows, failed.set)
        elif history and outputs:
            page = replay_page(History.open(*history), outputs, loaded, listener, max_rows)
        with page as url:
            logging.getLogger(__name__).info("The live page is at %s. Ctrl-C stops it.", url)
            failed.wait()
