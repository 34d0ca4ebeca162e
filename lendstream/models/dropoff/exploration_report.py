"""The report's section on how leavers' journeys differ from finishers'."""

import math
from collections.abc import Mapping
from itertools import combinations
from typing import Any

import numpy as np
import polars as pl
from numpy.typing import NDArray
from rapidfuzz.distance import Levenshtein

from lendstream.events.outputs import MAX_JOURNEY_STEPS
from lendstream.models.dropoff.examples import Examples
from lendstream.reports import Section, charts, tables
from lendstream.reports.page import Block
from lendstream.reports.tables import number, percent
from lendstream.times import DAY_MS, HOUR_MS, MINUTE_MS, SECOND_MS

_COMPARED_JOURNEYS, _LISTED_EXITS = 150, 12
_UNITS_MS = {"days": DAY_MS, "hours": HOUR_MS, "minutes": MINUTE_MS, "seconds": SECOND_MS}
_QUANTILES = np.linspace(0, 0.95, 96)


def exploration_section(examples: Examples) -> Section:
    groups = {
        "Finishers": examples.journeys.filter(~pl.col("dropped")),
        "Leavers": examples.journeys.filter("dropped"),
    }
    lengths = {name: rows["length"].to_numpy() for name, rows in groups.items()}
    durations_ms = {name: rows["duration_ms"].to_numpy() for name, rows in groups.items()}
    distances = {name: _edit_distances(examples.steps, rows) for name, rows in groups.items()}
    unit = _unit(max(np.quantile(values, _QUANTILES[-1]) for values in durations_ms.values()))
    rows: list[list[tables.Cell]] = [
        [
            name,
            len(groups[name]),
            number(np.median(lengths[name]), 0),
            _duration(np.median(durations_ms[name])),
            percent((lengths[name] >= MAX_JOURNEY_STEPS).mean()),
            percent(distances[name].mean()),
        ]
        for name in groups
    ]
    headers = ["", "Journeys", "Median actions", "Median duration", f"Reach step {MAX_JOURNEY_STEPS}", "Edit distance"]
    return Section(
        "Drop-off: how journeys go",
        [
            tables.table(headers, rows),
            f"Edit distance is the share of actions that must change to turn one journey's first {MAX_JOURNEY_STEPS} "
            f"into another's, over the length that both have. It is taken between up to {_COMPARED_JOURNEYS} journeys "
            "of each group: the higher, the more varied their paths.",
            _spread("Actions in a journey", "Actions", lengths),
            _spread("Time from first to last action", unit.title(), durations_ms, 1 / _UNITS_MS[unit]),
            _spread("Edit distance between two journeys", "Per cent of actions", distances, 100),
            _exits(groups["Leavers"]),
        ],
    )


def _edit_distances(steps: pl.DataFrame, journeys: pl.DataFrame) -> NDArray[np.float64]:
    sample = journeys["journey"].gather_every(math.ceil(len(journeys) / _COMPARED_JOURNEYS))
    rows = steps.select("journey", "action").filter(pl.col("journey").is_in(sample.implode()))
    paths = rows.group_by("journey", maintain_order=True).agg("action")["action"].to_list()
    pairs = combinations(paths, 2)
    return np.array([Levenshtein.normalized_distance(one[: len(other)], other[: len(one)]) for one, other in pairs])


def _spread(title: str, label: str, groups: Mapping[str, NDArray[Any]], scale: float = 1) -> Block:
    series = {name: (np.quantile(values, _QUANTILES) * scale, _QUANTILES) for name, values in groups.items()}
    return charts.line(title, series, label, "Share with at most this", y_percent=True)


def _exits(leavers: pl.DataFrame) -> Block:
    counts = leavers["last_action"].value_counts().sort("count", "last_action", descending=[True, False])
    shares = {action: count / len(leavers) for action, count in counts.head(_LISTED_EXITS).iter_rows()}
    return charts.bars("The actions after which people leave, as a share of all leavers", shares, percent=True)


def _unit(duration_ms: float) -> str:
    return next((unit for unit, size_ms in _UNITS_MS.items() if duration_ms >= 2 * size_ms), "seconds")


def _duration(duration_ms: float) -> str:
    unit = _unit(duration_ms)
    return f"{duration_ms / _UNITS_MS[unit]:,.1f} {unit}"
