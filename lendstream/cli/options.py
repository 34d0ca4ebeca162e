"""The options that commands share: for Kafka, and for the log of a long-running one."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Annotated, Literal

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

    def names_broker(self) -> bool:
        """Whether the option or the environment gives one, rather than the default."""
        return "broker" in self.settings().model_fields_set


@Parameter(name="*", group="Logging")
@dataclass(frozen=True, kw_only=True)
class LogOptions:
    log_level: Annotated[Literal["debug", "info", "warning", "error"], Parameter(env_var="LENDSTREAM_LOG_LEVEL")] = (
        "info"
    )
    """The least serious messages to log. Libraries log only warnings and errors."""
    log_format: Annotated[Literal["text", "json"], Parameter(env_var="LENDSTREAM_LOG_FORMAT")] = "text"
    """Lines of text, or one JSON object a line. Both go to standard error."""

    def set_up(self) -> None:
        from lendstream.logs import set_up_logging

        set_up_logging(self.log_level, self.log_format)


DEFAULT_KAFKA = KafkaOptions()
DEFAULT_LOGS = LogOptions()
