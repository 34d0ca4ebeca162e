"""Reads the API's arguments, each of which may be given as an object or as its path."""

import atexit
import shutil
import tempfile
from collections.abc import Mapping
from datetime import UTC, date, datetime, time
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from lendstream.config import Config, load_config
from lendstream.errors import UserError, describe_invalid
from lendstream.history.reader import History
from lendstream.times import to_ms

PathLike = Path | str
HistoryLike = History | PathLike
ConfigLike = Config | Mapping[str, Any] | PathLike | None
"""A `Config`, a config file, or a dict with the file's sections. None means the defaults."""
TimeLike = datetime | date | str
"""A time, or a day's start. Text is ISO 8601. Without a time zone, it is UTC."""


def as_history(history: HistoryLike, until: TimeLike | None = None) -> History:
    opened = history if isinstance(history, History) else History.open(history)
    return opened if until is None else opened.before(as_time_ms(until))


def as_config(config: ConfigLike) -> Config:
    if isinstance(config, Config):
        return config
    if not isinstance(config, Mapping):
        return load_config(None if config is None else Path(config))
    try:
        return Config.model_validate(config)
    except ValidationError as error:
        raise UserError(f"config: {describe_invalid(error)}") from None


def as_time_ms(moment: TimeLike) -> int:
    if isinstance(moment, str):
        try:
            moment = datetime.fromisoformat(moment)
        except ValueError:
            raise UserError(f"expected a day or a time such as 2026-06-30, found {moment!r:.80}.") from None
    if not isinstance(moment, datetime):
        moment = datetime.combine(moment, time())
    return to_ms(moment if moment.tzinfo else moment.replace(tzinfo=UTC))


def output_folder(out: PathLike | None, name: str) -> Path:
    """`out`, or else a temporary folder that lasts until Python exits."""
    if out is not None:
        return Path(out)
    parent = tempfile.mkdtemp(prefix="lendstream-")
    atexit.register(shutil.rmtree, parent, ignore_errors=True)
    return Path(parent, name)
