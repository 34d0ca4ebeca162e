"""Gathers what is held on one person."""

import json
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import polars as pl

from lendstream.analysis.privacy.state import PersonState
from lendstream.config.kafka import KafkaSettings
from lendstream.events.topics import INPUT_TOPICS, OUTPUT_TOPICS
from lendstream.history.folder import hold_parts, read_manifest, topic_files
from lendstream.history.outputs import scan_outputs
from lendstream.history.parts import Part, PartReader
from lendstream.history.scan_stats import ScanStats
from lendstream.services.monitor.database import export_person
from lendstream.times import format_time, now_ms

Tables = dict[str, list[dict[str, Any]]]
# By name, a function that reads what a place holds on the person now.
Places = dict[str, Callable[[], Tables]]

STATE, MONITOR = "workers' state", "monitor"


def history_place(folder: Path) -> str:
    return f"history {folder}"


@contextmanager
def places_of(
    settings: KafkaSettings, applicant_id: str, histories: list[Path], monitor_dir: Path | None
) -> Iterator[Places]:
    """The places that `export` and `erase` look in."""
    with PersonState(settings, applicant_id) as state:
        places: Places = {STATE: state.read}
        places |= {history_place(folder): partial(rows_in_history, folder, applicant_id) for folder in histories}
        if monitor_dir:
            places[MONITOR] = partial(export_person, monitor_dir, applicant_id)
        yield places


def export(applicant_id: str, places: Places) -> dict[str, Any]:
    found = {name: {table: rows for table, rows in read().items() if rows} for name, read in places.items()}
    return {"applicant_id": applicant_id, "exported_at": format_time(now_ms()), "places": found}


def rows_in_history(folder: Path, applicant_id: str) -> Tables:
    """What is really in the files, including what other readers leave out."""
    read_manifest(folder)
    theirs, tables = pl.col("applicant_id") == applicant_id, {}
    # The hold ends when this function does, with its expression.
    hold_parts(folder, theirs)
    for topic in INPUT_TOPICS:
        parts = PartReader(topic).read(topic_files(folder, topic), ScanStats())
        tables[topic] = [json.loads(message) for part in parts for message in _messages(part, theirs)]
    for topic in OUTPUT_TOPICS:
        tables[topic] = scan_outputs(topic, topic_files(folder, topic)).filter(theirs).collect().to_dicts()
    return tables


def _messages(part: Part, chosen: pl.Expr) -> pl.Series:
    rows = part.events.filter(chosen).select("row")
    return part.source.join(rows, on="row").sort("row").select(part.message).collect().to_series()
