"""Opens kafka-python clients, and turns their failures into one clear line."""

import logging
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, suppress
from typing import Any, TypeVar

from kafka import KafkaAdminClient, KafkaConsumer, KafkaProducer
from kafka.errors import KafkaError, KafkaTimeoutError

from lendstream.config.kafka import KafkaSettings
from lendstream.errors import UserError

CONNECT_TIMEOUT_MS = 4000
# Well above an event's limit, so that an oversized event reaches a worker and becomes a dead letter.
MAX_RECORD_BYTES = 16 * 2**20

Client = TypeVar("Client")


class _Complaints(logging.Handler):
    """kafka-python reports a refused certificate or connection only to its log, then times out."""

    def __init__(self) -> None:
        super().__init__()
        self.errors: list[Exception] = []

    def emit(self, record: logging.LogRecord) -> None:
        self.errors += [argument for argument in record.args or () if isinstance(argument, Exception)]


def connect(client: Callable[..., Client], settings: KafkaSettings, **options: Any) -> Client:
    if settings.sasl_password and logging.getLogger("kafka").isEnabledFor(logging.DEBUG):
        # Its debug log holds the password, in the configuration and in the bytes on the wire.
        logging.getLogger("kafka").setLevel(logging.INFO)
    complaints, log = _Complaints(), logging.getLogger("kafka.net.manager")
    log.addHandler(complaints)
    try:
        defaults = {"bootstrap_timeout_ms": CONNECT_TIMEOUT_MS, "reconnect_backoff_max_ms": 1000}
        return client(**settings.kafka_python() | defaults | options)
    except KafkaError as error:
        cause = next(iter(complaints.errors), error) if isinstance(error, KafkaTimeoutError) else error
        remedy = (
            "Check --broker, the user name and password, and the other LENDSTREAM_SASL* and LENDSTREAM_TLS* settings."
            if settings.sasl_mechanism
            else "Check --broker and the LENDSTREAM_TLS* settings, or start a local broker with `lendstream broker`."
        )
        raise UserError(
            f"cannot connect to Kafka at {settings.broker} with {settings.security_protocol} ({cause}). {remedy}"
        ) from None
    finally:
        log.removeHandler(complaints)


@contextmanager
def explained(settings: KafkaSettings, failure: type[Exception] = KafkaError) -> Iterator[None]:
    """For work on a connected client, which fails when the broker goes away or refuses a request."""
    try:
        yield
    except failure as error:
        raise UserError(f"Kafka at {settings.broker} failed a request ({error}). Check it, and try again.") from error


@contextmanager
def open_admin(settings: KafkaSettings) -> Iterator[KafkaAdminClient]:
    with closing(connect(KafkaAdminClient, settings)) as admin, explained(settings):
        yield admin


@contextmanager
def open_producer(settings: KafkaSettings, **options: Any) -> Iterator[KafkaProducer]:
    """An idempotent producer. The caller waits for its acknowledgements: closing does not."""
    defaults = {"max_request_size": MAX_RECORD_BYTES, "allow_auto_create_topics": False, "metrics_enabled": False}
    producer = connect(KafkaProducer, settings, **defaults | options)
    try:
        with explained(settings):
            yield producer
    finally:
        # `close` alone raises over unacknowledged records, before it stops the thread that would send them.
        producer._sender.force_close()
        producer._sender.join(CONNECT_TIMEOUT_MS / 1000)
        with suppress(KafkaTimeoutError):
            producer.close(timeout=0)


def new_consumer(settings: KafkaSettings, **options: Any) -> KafkaConsumer:
    """A consumer that sees only committed records, and commits no offset by itself."""
    defaults = {
        "isolation_level": "read_committed",
        "enable_auto_commit": False,
        "auto_offset_reset": "earliest",
        "allow_auto_create_topics": False,
        # A poll takes all that was fetched: a partition with records left over would sit out the next long poll.
        "max_poll_records": 1_000_000,
        "fetch_max_bytes": 4 * 2**20,
        "metrics_enabled": False,
    }
    return connect(KafkaConsumer, settings, **defaults | options)
