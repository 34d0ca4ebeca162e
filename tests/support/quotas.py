"""Sets a client's quota, for which neither Kafka library has a request."""

from aiokafka.protocol.api import RequestStruct, Response
from aiokafka.protocol.types import Array, Boolean, Float64, Int32, Schema, String

from lendstream.events.topics import ACTIVITY
from lendstream.streams.wire.cluster import run_on_cluster
from lendstream.streams.wire.requests import Versioned

TEXT = String("utf-8")


class QuotasAltered(Response):
    API_KEY, API_VERSION = 49, 0
    SCHEMA = Schema(("throttle_time_ms", Int32))


class AlterClientQuotas(RequestStruct):
    API_KEY, API_VERSION, RESPONSE_TYPE = 49, 0, QuotasAltered
    ENTITY, CHANGES = Array(("type", TEXT), ("name", TEXT)), Array(("key", TEXT), ("to", Float64), ("remove", Boolean))
    SCHEMA = Schema(("entries", Array(("entity", ENTITY), ("changes", CHANGES))), ("validate_only", Boolean))


def set_quota(settings, client_id, key, bytes_per_second):
    """With no `client_id` it is for every client, and with no rate it is lifted."""
    change = key, bytes_per_second or 0, bytes_per_second is None
    request = Versioned(AlterClientQuotas([([("client-id", client_id)], [change])], False))
    run_on_cluster(settings, [ACTIVITY], lambda cluster: cluster.send(cluster._client.get_random_node(), request))
