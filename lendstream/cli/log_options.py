"""The options that every long-running command shares."""

from dataclasses import dataclass
from typing import Annotated, Literal

from cyclopts import Parameter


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


DEFAULT_LOGS = LogOptions()
