"""What an operator chooses for one worker."""

import re
from dataclasses import dataclass
from pathlib import Path

from lendstream.config.kafka import KafkaSettings
from lendstream.errors import UserError
from lendstream.events.topics import SOURCE_TOPICS

MAX_SET_ASIDE = 100_000


@dataclass(frozen=True, kw_only=True)
class WorkerOptions:
    bundle: Path
    data_dir: Path
    config: Path | None
    host: str
    port: int | None
    standbys: int
    session_timeout_ms: int
    set_aside: frozenset[tuple[str, int, int]]
    accept_incomplete: bool
    skip_lost_input: bool


def parse_places(text: str, settings: KafkaSettings) -> set[tuple[str, int, int]]:
    """The messages that `TOPIC:PARTITION:OFFSET` or `TOPIC:PARTITION:FIRST-LAST` names."""
    match = re.fullmatch(r"(.+):([0-9]{1,9}):([0-9]{1,18})(?:-([0-9]{1,18}))?", text)
    if not match or (topic := match[1].removeprefix(settings.topic(""))) not in SOURCE_TOPICS:
        raise UserError(
            f"--dead-letter: expected TOPIC:PARTITION:OFFSET, such as activity:3:1207, where TOPIC is one of "
            f"{', '.join(SOURCE_TOPICS)}; found {text!r}"
        )
    offsets = range(int(match[3]), int(match[4] or match[3]) + 1)
    if not 0 < len(offsets) <= MAX_SET_ASIDE:
        raise UserError(f"--dead-letter: expected a rising range of at most {MAX_SET_ASIDE:,} offsets; found {text!r}")
    return {(topic, int(match[2]), offset) for offset in offsets}
