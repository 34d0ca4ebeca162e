"""Sets up logging for a process: times, levels, a JSON form, and no personal data.

Lendstream's own log calls never pass ids, attributes or message bodies. Two other ways in are closed here. Libraries
log only from WARNING up, as their lower levels hold records, passwords and URLs. And an exception's text is left out
unless its type is known to be safe, as a `KeyError` or a parser's error quotes the data that it failed on.
"""

import json
import logging
import sys
import threading
import time
import traceback
from collections.abc import Iterator
from datetime import UTC, datetime
from typing import Literal

from lendstream.errors import UserError

Level = Literal["debug", "info", "warning", "error"]
Format = Literal["text", "json"]

_REPEAT_AFTER_S = 10
_SAFE_LIBRARIES = ("kafka.errors", "aiokafka.errors")


def set_up_logging(level: Level = "info", form: Format = "text") -> None:
    """Logs to standard error, including Python's warnings and uncaught exceptions."""
    handler = _StandardError()
    handler.setFormatter(_Formatter(form))
    handler.addFilter(_RepeatFilter())
    handler.setLevel(level.upper())
    root = logging.getLogger()
    root.handlers = [*(each for each in root.handlers if not isinstance(each, _StandardError)), handler]
    root.setLevel(logging.WARNING)
    logging.getLogger("lendstream").setLevel(level.upper())
    logging.captureWarnings(True)
    log = logging.getLogger("lendstream")
    sys.excepthook = lambda _, error, __: log.critical("Stopped by an unexpected error.", exc_info=error)
    threading.excepthook = lambda failure: log.critical("A thread failed.", exc_info=failure.exc_value)


def logs_json() -> bool:
    formatters = (handler.formatter for handler in logging.getLogger().handlers)
    return any(isinstance(formatter, _Formatter) and formatter.form == "json" for formatter in formatters)


class _StandardError(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        try:
            sys.stderr.write(self.format(record) + "\n")
            sys.stderr.flush()
        except Exception:
            # `handleError` would print the record's arguments, and a full disk must not stop the process here.
            return


class _RepeatFilter(logging.Filter):
    """Passes one warning from each place in the code every ten seconds, and counts the others.

    A Kafka client logs every retry, ten times a second while a broker is away. Lendstream's own messages count as
    repeats only if their text is the same.
    """

    def __init__(self) -> None:
        super().__init__()
        self._passed_at: dict[object, float] = {}
        self._held_back: dict[object, int] = {}

    def filter(self, record: logging.LogRecord) -> bool:
        if record.levelno < logging.WARNING or record.exc_info:
            return True
        is_ours = record.name.startswith("lendstream")
        kind, now = (record.pathname, record.lineno, record.getMessage() if is_ours else None), time.monotonic()
        if now - self._passed_at.get(kind, -_REPEAT_AFTER_S) < _REPEAT_AFTER_S:
            self._held_back[kind] = self._held_back.get(kind, 0) + 1
            return False
        record.repeats = self._held_back.pop(kind, 0)
        if len(self._passed_at) > 1000:
            self._passed_at, self._held_back = {}, {}
        self._passed_at[kind] = now
        return True


class _Formatter(logging.Formatter):
    def __init__(self, form: Format) -> None:
        super().__init__()
        self.form = form

    def format(self, record: logging.LogRecord) -> str:
        error = record.exc_info[1] if record.exc_info else None
        entry = {
            "time": datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds")[:-6] + "Z",
            "level": record.levelname,
            "logger": record.name,
            "message": _message(record, error),
        }
        if repeats := getattr(record, "repeats", 0):
            entry["message"] += f" (and {repeats} more like it since the last)"
        trace = "".join(_traceback(error, set())).rstrip() if error else None
        if self.form == "json":
            return json.dumps(entry | {"traceback": trace} if trace else entry)
        return "{time} {level} {logger}: {message}".format_map(entry) + (f"\n{trace}" if trace else "")


def _is_safe(error: BaseException) -> bool:
    return isinstance(error, UserError | OSError | ImportError) or type(error).__module__ in _SAFE_LIBRARIES


def _message(record: logging.LogRecord, error: BaseException | None) -> str:
    message = record.getMessage().rstrip()
    if record.name == "asyncio":
        # The other lines show the task, with its arguments or its exception's.
        return message.partition("\n")[0].partition("(")[0]
    for each in (*(record.args or ()), record.msg, error):
        if isinstance(each, BaseException) and not _is_safe(each):
            for text in filter(None, (repr(each), str(each))):
                message = message.replace(text, type(each).__name__)
    return message


def _traceback(error: BaseException, seen: set[int]) -> Iterator[str]:
    """The frames, types and notes of an exception and its causes."""
    seen.add(id(error))
    cause = error.__cause__ or (None if error.__suppress_context__ else error.__context__)
    for earlier in (cause, *(error.exceptions if isinstance(error, BaseExceptionGroup) else ())):
        if earlier and id(earlier) not in seen:
            yield from _traceback(earlier, seen)
            yield "\nThat led to:\n\n"
    yield "Traceback (most recent call last):\n"
    yield from traceback.format_tb(error.__traceback__)
    yield f"{type(error).__name__}: {error if _is_safe(error) else '(text left out, as it may hold personal data)'}\n"
    yield from (f"{note}\n" for note in getattr(error, "__notes__", ()))
