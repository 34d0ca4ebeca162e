"""Confluent's own serializers write the messages. A small server stands in for the registry's REST API."""

import json
from datetime import UTC, datetime
from decimal import Decimal
from http.server import BaseHTTPRequestHandler

import pytest
from confluent_kafka.schema_registry import SchemaRegistryClient
from confluent_kafka.schema_registry.avro import AvroSerializer
from confluent_kafka.schema_registry.json_schema import JSONSerializer
from confluent_kafka.schema_registry.protobuf import ProtobufSerializer
from confluent_kafka.serialization import MessageField, SerializationContext
from google.protobuf import descriptor_pb2, descriptor_pool, message_factory, text_format, timestamp_pb2

from lendstream.errors import UserError
from lendstream.events.topics import APPLICATIONS
from lendstream.services.ingest.schema_registry import SchemaRegistry
from lendstream.streams.wire.errors import Interrupted
from tests.ingest.rig import EXAMPLES, Ingest
from tests.support.services import LoopbackServer

TOPIC, TIME = "loan-applications", datetime(2024, 1, 1, 10, 0, 0, 123456, UTC)
CONTEXT = SerializationContext(TOPIC, MessageField.VALUE)
LOAN = {"loan_id": 7, "customer": {"id": "u", "homeowner": False}}
PROTO = """
name: "loan.proto" package: "bank" syntax: "proto3" dependency: "google/protobuf/timestamp.proto"
message_type {
  name: "Customer"
  field { name: "id" number: 1 type: TYPE_STRING }
  field { name: "homeowner" number: 2 type: TYPE_BOOL }
}
message_type {
  name: "Loan"
  field { name: "loan_id" number: 1 type: TYPE_INT64 }
  field { name: "customer" number: 2 type: TYPE_MESSAGE type_name: ".bank.Customer" }
  field { name: "submitted_at" number: 3 type: TYPE_MESSAGE type_name: ".google.protobuf.Timestamp" }
  field { name: "amount" number: 4 type: TYPE_DOUBLE }
}
"""


class Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        self.server.schemas.append(json.loads(self.rfile.read(int(self.headers["Content-Length"]))))
        self.answer(200, self.server.schemas[-1] | {"id": len(self.server.schemas), "version": 1})

    def do_GET(self):
        schemas = {f"/schemas/ids/{number}": schema for number, schema in enumerate(self.server.schemas, 1)}
        schema = schemas.get(self.path.partition("?")[0])
        status = self.server.failure or (200 if schema else 404)
        self.answer(status, schema if status == 200 else {"error_code": status, "message": "no"})

    def answer(self, status, body):
        self.send_response(status)
        self.end_headers()
        self.wfile.write(json.dumps(body).encode())

    def log_message(self, *_):
        pass


@pytest.fixture
def server():
    with LoopbackServer(Handler, "") as server:
        server.schemas, server.failure = [], None
        yield server


def record(name, **fields):
    return {"type": "record", "name": name, "fields": [{"name": key, "type": kind} for key, kind in fields.items()]}


def avro(client):
    schema = record(
        "Loan",
        loan_id="long",
        customer=record("Customer", id="string", homeowner="boolean"),
        submitted_at={"type": "long", "logicalType": "timestamp-micros"},
        amount=["null", {"type": "bytes", "logicalType": "decimal", "precision": 9, "scale": 2}],
    )
    loan = LOAN | {"submitted_at": TIME, "amount": Decimal("1200.50")}
    return AvroSerializer(client, json.dumps(schema))(loan, CONTEXT)


def debezium_avro(client):
    amount = record("Decimal", scale="int", value="bytes") | {"connect.name": "io.debezium.data.VariableScaleDecimal"}
    time = {"type": "long", "connect.name": "io.debezium.time.MicroTimestamp"}
    customer = record("Customer", id="string", homeowner="boolean")
    row = record("Value", loan_id="long", customer=customer, submitted_at=time, amount=["null", amount])
    schema = record(
        "Envelope", before=["null", row], after=["null", "Value"], op="string", source=record("S", ts_ms="long")
    )
    loan = LOAN | {"submitted_at": 1704103200123456, "amount": {"scale": 1, "value": (12005).to_bytes(2)}}
    envelope = {"before": None, "after": loan, "op": "c", "source": {"ts_ms": 1704103200200}}
    return AvroSerializer(client, json.dumps(schema))(envelope, CONTEXT)


def json_schema(client):
    schema = {"title": "Loan", "type": "object", "properties": {"amount": {"type": "number"}}}
    loan = LOAN | {"submitted_at": TIME.isoformat(), "amount": 1200.5}
    return JSONSerializer(json.dumps(schema), client)(loan, CONTEXT)


def protobuf(client):
    pool = descriptor_pool.DescriptorPool()
    pool.AddSerializedFile(timestamp_pb2.DESCRIPTOR.serialized_pb)
    pool.Add(text_format.Parse(PROTO, descriptor_pb2.FileDescriptorProto()))
    kind = message_factory.GetMessageClass(pool.FindMessageTypeByName("bank.Loan"))
    loan = kind(**LOAN, amount=1200.5, submitted_at={"seconds": 1704103200, "nanos": 123456000})
    return ProtobufSerializer(kind, client)(loan, CONTEXT)


@pytest.mark.parametrize("write", [avro, debezium_avro, json_schema, protobuf])
def test_each_format_gives_the_same_application(server, write):
    message = write(SchemaRegistryClient({"url": server.url}))
    ingest = Ingest((EXAMPLES / "registry.toml").read_text(), registry=SchemaRegistry(server.url))
    ingest.send(TOPIC, message[:-3], b"\0\0\0\0\x09{}", b"\0", message).run()
    assert ingest.rows(APPLICATIONS, "applicant_id", "application_id", "time", "attributes") == [
        ("u", "7", 1704103200123, {"amount": 1200.5, "homeowner": False})
    ]
    for cause, error in zip(("does not fit schema 1", "has no schema 9", "too short"), ingest.errors, strict=True):
        assert cause in error


@pytest.mark.parametrize(("status", "error"), [(500, Interrupted), (401, UserError)])
def test_a_failing_registry_makes_no_dead_letter(server, status, error):
    message, registry = avro(SchemaRegistryClient({"url": server.url})), SchemaRegistry(server.url)
    server.failure = status
    with pytest.raises(error):
        registry.decode(message)
    server.failure = None
    assert registry.decode(message)["loan_id"] == 7
