"""The places that `export` and `erase` look in."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path

from lendstream.analysis.privacy.export import MONITOR, STATE, Places, history_place, rows_in_history
from lendstream.analysis.privacy.state import PersonState
from lendstream.config.kafka import KafkaSettings
from lendstream.services.monitor.database import export_person


@contextmanager
def places_of(
    settings: KafkaSettings, applicant_id: str, histories: list[Path], monitor_dir: Path | None
) -> Iterator[Places]:
    with PersonState(settings, applicant_id) as state:
        places: Places = {STATE: state.read}
        places |= {history_place(folder): partial(rows_in_history, folder, applicant_id) for folder in histories}
        if monitor_dir:
            places[MONITOR] = partial(export_person, monitor_dir, applicant_id)
        yield places
