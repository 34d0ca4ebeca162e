"""Opens Kafka clients, and turns their failures into one clear line.

aiokafka reads and writes all records. kafka-python only administers, since aiokafka cannot learn a topic's id.
"""

import asyncio
import logging
import random
import time
from collections.abc import AsyncIterator, Callable, Collection, Iterator
from contextlib import asynccontextmanager, closing, contextmanager, suppress
from functools import partial
from typing import Any, TypeVar

import aiokafka.errors
import kafka.errors
from aiokafka import AIOKafkaClient, AIOKafkaConsumer
from aiokafka.protocol.metadata import MetadataRequest
from kafka import KafkaAdminClient
from kafka.net.compat import KafkaNetClient

from lendstream.config.kafka import KafkaSettings
from lendstream.config.oauth import tokens_for
from lendstream.errors import UserError
from lendstream.times import SECOND_MS

CONNECT_TIMEOUT_MS = 4000
CLOSE_TIMEOUT_S = 5
_BROKERS_TRIED = 3
# The most that common managed services allow. It is well above an event's limit, so that an oversized event reaches a
# worker and becomes a dead letter.
MAX_RECORD_BYTES = 8 * 2**20

KAFKA_ERRORS = (kafka.errors.KafkaError, aiokafka.errors.KafkaError)
# The protocol's codes for a missing ACL: on a topic, a group, the cluster and a transactional id.
_NOT_AUTHORIZED = {29, 30, 31, 53}

Client = TypeVar("Client")


class KafkaUnavailableError(UserError):
    """Kafka failed a request, or did not answer. Trying again later may work."""


class _ConnectionErrors(logging.Handler):
    """kafka-python reports a refused certificate or connection only to its log, then times out."""

    def __init__(self) -> None:
        super().__init__()
        self.errors: list[Exception] = []

    def emit(self, record: logging.LogRecord) -> None:
        self.errors += [argument for argument in record.args or () if isinstance(argument, Exception)]


def _without_traceback(record: logging.LogRecord) -> bool:
    """kafka-python logs a broker's reset of a connection as if its own code had failed."""
    if record.exc_info and isinstance(error := record.exc_info[1], ConnectionError):
        record.msg, record.args, record.exc_info = "The connection to a broker broke: %s", (error,), None
    return True


logging.getLogger("kafka.net.transport").addFilter(_without_traceback)


def connect(client: Callable[..., Client], settings: KafkaSettings, **options: Any) -> Client:
    """Connects a kafka-python client, or says why that is not possible."""
    if settings.sasl_mechanism == "OAUTHBEARER":
        # Fetched first, since the client would hide a failure behind a time-out.
        try:
            tokens_for(settings).get()
        except UserError as error:
            raise KafkaUnavailableError(str(error)) from None
    logged, log = _ConnectionErrors(), logging.getLogger("kafka.net.manager")
    log.addHandler(logged)
    try:
        # The client warns of a blocked loop by wall time, which includes its thread's waits for the interpreter or a
        # core. By default 0.1 s is enough, and a start on a busy machine exceeds that.
        network = partial(KafkaNetClient, slow_task_threshold_secs=CONNECT_TIMEOUT_MS / SECOND_MS)
        defaults = {
            "bootstrap_timeout_ms": CONNECT_TIMEOUT_MS,
            "reconnect_backoff_max_ms": 1000,
            "kafka_client": network,
        }
        return client(**settings.kafka_python() | defaults | options)
    except kafka.errors.KafkaError as error:
        cause = next(iter(logged.errors), error) if isinstance(error, kafka.errors.KafkaTimeoutError) else error
        remedy = (
            "Check --broker, the user name and password, and the other LENDSTREAM_SASL* and LENDSTREAM_TLS* settings."
            if settings.sasl_mechanism
            else "Check --broker and the LENDSTREAM_TLS* settings, or start a local broker with `lendstream broker`."
        )
        raise KafkaUnavailableError(
            f"cannot connect to Kafka at {settings.broker} with {settings.security_protocol} ({cause}). {remedy}"
        ) from None
    finally:
        log.removeHandler(logged)


@contextmanager
def explained(settings: KafkaSettings) -> Iterator[None]:
    """Turns either library's errors into `KafkaUnavailableError` or, for a missing ACL, a plain `UserError`."""
    try:
        yield
    except KAFKA_ERRORS as error:
        if getattr(error, "errno", None) in _NOT_AUTHORIZED:
            raise UserError(
                f"Kafka at {settings.broker} refused a request ({error}). Grant this user the ACLs that the command "
                "needs; `lendstream acls` lists them."
            ) from error
        raise KafkaUnavailableError(
            f"Kafka at {settings.broker} failed a request ({error}). Check it, and try again."
        ) from error


def connect_admin(settings: KafkaSettings) -> KafkaAdminClient:
    """The client picks a broker at random, which may have just died, so this finds one that answers."""
    admin = connect(KafkaAdminClient, settings)
    manager, pick = admin._manager, admin._manager.least_loaded_node

    def connected_node() -> Any:
        """Left alone, the client picks again whenever its connection is busy, as during its own metadata refresh."""
        nodes = (broker.node_id for broker in manager.cluster.brokers())
        connected = [node for node in nodes if (connection := manager._conns.get(node)) and connection.connected]
        return connected[0] if connected else pick()

    manager.least_loaded_node = connected_node
    for _ in range(_BROKERS_TRIED):
        with suppress(kafka.errors.KafkaError):
            admin.describe_topics([])
            break
    return admin


@contextmanager
def open_admin(settings: KafkaSettings) -> Iterator[KafkaAdminClient]:
    with closing(connect_admin(settings)) as admin, explained(settings):
        yield admin


def wait_for_group_coordinator(settings: KafkaSettings) -> None:
    """A new cluster sets one up only when it is first asked, and until then each member of a group logs errors.

    Any other failure is left for those members to report.
    """
    with open_admin(settings) as admin, suppress(kafka.errors.KafkaError):
        for _ in range(100):
            with suppress(kafka.errors.CoordinatorNotAvailableError):
                admin._manager.run(admin._find_coordinator_id, settings.group)
                return
            time.sleep(0.1)


@asynccontextmanager
async def open_consumer(settings: KafkaSettings, **options: Any) -> AsyncIterator[AIOKafkaConsumer]:
    """A consumer that sees only committed records, and neither commits nor resets an offset by itself."""
    defaults = {
        "isolation_level": "read_committed",
        "enable_auto_commit": False,
        "auto_offset_reset": "none",
        "fetch_max_bytes": 4 * 2**20,
    }
    consumer = AIOKafkaConsumer(**settings.aiokafka() | defaults | options)
    forbid_topic_creation(consumer._client)
    try:
        with explained(settings):
            await consumer.start()
        yield consumer
    finally:
        # Stopping waits for a broker that may be gone.
        with suppress(TimeoutError, aiokafka.errors.KafkaError):
            await asyncio.wait_for(consumer.stop(), CLOSE_TIMEOUT_S)


def forbid_topic_creation(client: AIOKafkaClient) -> None:
    """aiokafka always asks brokers to create a missing topic, which would bring a deleted one back, empty."""
    client._metadata_update = partial(_update_metadata, client)


async def _update_metadata(client: AIOKafkaClient, cluster: Any, topics: Collection[str]) -> bool:
    brokers = list(client.cluster.brokers())
    for broker in random.sample(brokers, len(brokers)):
        # uvloop raises RuntimeError on a connection that has just been reset.
        with suppress(aiokafka.errors.KafkaError, RuntimeError):
            metadata = await client.send(broker.nodeId, MetadataRequest(list(topics), allow_auto_topic_creation=False))
            if metadata.brokers:
                cluster.update_metadata(metadata)
                return True
    # Callers ask again at once.
    await asyncio.sleep(0.1)
    return False
