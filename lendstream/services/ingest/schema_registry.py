"""Decodes Avro, JSON Schema and Protobuf in the schema registry's framing, with Confluent's library."""

import io
import json
from collections.abc import Callable
from typing import Any, cast

from confluent_kafka.schema_registry import Schema, SchemaRegistryClient, SchemaRegistryError
from confluent_kafka.schema_registry._sync.protobuf import _resolve_named_schema
from confluent_kafka.schema_registry.avro import AvroDeserializer
from confluent_kafka.schema_registry.common.protobuf import _init_pool, _str_to_proto
from confluent_kafka.schema_registry.common.serde import SchemaId
from confluent_kafka.schema_registry.json_schema import JSONDeserializer
from confluent_kafka.schema_registry.protobuf import ProtobufDeserializer
from google.protobuf import descriptor_pool, json_format, message_factory

from lendstream.errors import UserError
from lendstream.history.mapping.messages import connect_schema_of
from lendstream.streams.wire.errors import Interrupted

Decode = Callable[[bytes], object]

_TIMEOUT_S = 10
_HEADER_BYTES = 5
# A message is read by the schema that it names, so the library need look up no subject.
_NO_SUBJECT = {"subject.name.strategy": lambda *_: None}


class SchemaRegistry:
    def __init__(self, url: str, credentials: str | None = None) -> None:
        """`credentials` are USER:PASSWORD."""
        options = {"url": url, "timeout": _TIMEOUT_S, "max.retries": 0}
        try:
            self._client = SchemaRegistryClient(
                options | ({"basic.auth.user.info": credentials} if credentials else {})
            )
        except ValueError as error:
            raise UserError(f"--schema-registry: {error}") from None
        self._decoders: dict[int, Decode] = {}

    def decode(self, message: bytes) -> object:
        """Raises ValueError for a message that is at fault, and `Interrupted` while the registry is."""
        if len(message) < _HEADER_BYTES:
            raise ValueError("the message is too short for the schema registry's framing")
        if (schema_id := int.from_bytes(message[1:_HEADER_BYTES])) not in self._decoders:
            self._decoders[schema_id] = self._fetch(schema_id)
        try:
            return self._decoders[schema_id](message)
        except Exception as error:  # Each of the three codecs raises its own.
            raise ValueError(f"the message does not fit schema {schema_id}: {error!s:.300}") from None

    def _fetch(self, schema_id: int) -> Decode:
        try:
            schema = self._client.get_schema(schema_id, fmt="serialized")
            if schema.schema_type == "PROTOBUF":
                return self._protobuf(schema)
            if schema.schema_type == "JSON":
                return cast(Decode, JSONDeserializer(schema, schema_registry_client=self._client, conf=_NO_SUBJECT))
            return self._avro(schema)
        except SchemaRegistryError as error:
            if error.http_status_code == 404:
                raise ValueError(f"the schema registry has no schema {schema_id}") from None
            if error.http_status_code in (401, 403):
                raise UserError(
                    "The schema registry refused us. Set LENDSTREAM_SCHEMA_REGISTRY_CREDENTIALS to USER:PASSWORD."
                ) from None
            raise Interrupted(f"the schema registry answered {error.http_status_code}") from None
        except Exception as error:  # Its HTTP client, and so the kind of error, depends on what is installed.
            raise Interrupted(f"could not get schema {schema_id} from the registry: {type(error).__name__}") from None

    def _avro(self, schema: Schema) -> Decode:
        decode: Decode = AvroDeserializer(self._client, schema, conf=_NO_SUBJECT)
        if "connect.name" in (schema.schema_str or ""):
            # Debezium names its dates and times only in Kafka Connect's terms.
            connect_schema = connect_schema_of(json.loads(schema.schema_str or "{}"), {})
            return lambda message: {"schema": connect_schema, "payload": decode(message)}
        return decode

    def _protobuf(self, schema: Schema) -> Decode:
        """The library wants a compiled class, so one is built from the registry's descriptor."""
        pool, file = descriptor_pool.DescriptorPool(), _str_to_proto("message.proto", schema.schema_str or "")
        _init_pool(pool)
        _resolve_named_schema(schema, self._client, pool)
        pool.Add(file)
        decoders: dict[tuple[int, ...], Any] = {}

        def decode(message: bytes) -> object:
            header = SchemaId("PROTOBUF")
            header.from_bytes(io.BytesIO(message))
            if (indexes := tuple(header.message_indexes or [0])) not in decoders:
                names, choices = [file.package], file.message_type
                for index in indexes:
                    names.append(choices[index].name)
                    choices = choices[index].nested_type
                descriptor = pool.FindMessageTypeByName(".".join(filter(None, names)))
                decoders[indexes] = ProtobufDeserializer(message_factory.GetMessageClass(descriptor))
            # Protobuf does not send a zero or a false, which is a value all the same.
            return json_format.MessageToDict(
                decoders[indexes](message), always_print_fields_with_no_presence=True, preserving_proto_field_name=True
            )

        return decode
