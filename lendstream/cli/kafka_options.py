"""The options that every Kafka command shares."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

from cyclopts import Parameter

if TYPE_CHECKING:
    from lendstream.config.kafka import KafkaSettings


@Parameter(name="*", group="Kafka")
@dataclass(frozen=True, kw_only=True)
class KafkaOptions:
    broker: str | None = None
    """HOST:PORT of a Kafka broker. Default: LENDSTREAM_BROKER, or 127.0.0.1:9092."""
    prefix: str | None = None
    """What every topic's name starts with. Default: LENDSTREAM_PREFIX, or lendstream."""

    def settings(self) -> "KafkaSettings":
        """TLS and SASL come from the environment, which keeps secrets out of the process list."""
        from lendstream.config.kafka import KafkaSettings

        return KafkaSettings.load(broker=self.broker, prefix=self.prefix)


DEFAULT_KAFKA = KafkaOptions()
