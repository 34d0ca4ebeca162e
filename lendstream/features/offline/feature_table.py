"""The features of every application in a history, as the worker would have computed them."""

from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np
import polars as pl

from lendstream.config.features import FeatureSet, Velocity, ratios_in_order, velocities
from lendstream.events.topics import APPLICATIONS
from lendstream.features.fields import MAX_TEXT_LENGTH, shorten
from lendstream.features.kernels import Ints
from lendstream.features.kernels.cells import FALSE, MISSING, TEXT, TRUE
from lendstream.features.offline.entity_events import Dictionary, field_columns, load_events
from lendstream.features.offline.field_checks import check_fields, field_kinds
from lendstream.features.program import PICKING_AGGREGATES, WHOLE_AGGREGATES
from lendstream.history.columns import KINDS, Kind
from lendstream.history.reader import History


def feature_table(
    history: History, features: FeatureSet, *, check: bool = True, applications: pl.DataFrame | None = None
) -> pl.DataFrame:
    """`application_id` and a column for each feature, in the order of the applications' (time, event_id).

    A `first` or `last` whose values are of several types is a struct of `number`, `text` and `flag`.
    With `check`, a feature over a field that the history lacks is refused.
    `applications` narrows the table to some of the scanned ones, in that order.
    """
    if check:
        check_fields(history, features)
    groups: defaultdict[tuple[str, str], dict[str, Velocity]] = defaultdict(dict)
    for name, feature in velocities(features).items():
        groups[feature.on, feature.by][name] = feature
    if applications is None:
        applications = _applications(history, {by for _, by in groups})

    columns = {"application_id": applications["application_id"]}
    # One group's serial stretches leave room for another. More at a time would only take more memory.
    with ThreadPoolExecutor(2) as pool:
        for found in pool.map(partial(_group_columns, history, applications), groups, groups.values()):
            columns |= found
    for name, ratio in ratios_in_order(features):
        numerator, denominator = (_as_numbers(columns[part]).to_numpy() for part in ratio.ratio)
        columns[name] = pl.Series(divide_columns(numerator, denominator), nan_to_null=True)
    return pl.DataFrame({name: columns[name] for name in ["application_id", *features]})


def _applications(history: History, entities: set[str]) -> pl.DataFrame:
    ordered = history.scan(APPLICATIONS).sort("time", "event_id", "applicant_id")
    schema = ordered.collect_schema()
    named = (column for by in entities for column in field_columns(APPLICATIONS, by, schema).values())
    return ordered.select("application_id", "time", *named).collect()


def _group_columns(
    history: History, applications: pl.DataFrame, source: tuple[str, str], group: dict[str, Velocity]
) -> dict[str, pl.Series]:
    """Features that share a topic and an entity read the same events."""
    (topic, by), definitions = source, list(group.values())
    fields = list(dict.fromkeys(field for feature in definitions for field in feature.fields))
    picked = [feature.field or "" for feature in definitions if feature.aggregate in PICKING_AGGREGATES]
    events = load_events(history, applications, topic, by, fields, picked)
    columns = {}
    for (name, feature), cells in zip(group.items(), events.evaluate(definitions), strict=True):
        if feature.aggregate in PICKING_AGGREGATES:
            columns[name] = _picked(cells, events.dictionary, field_kinds(history, topic, feature.field or ""))
        else:
            columns[name] = _numbers(cells).cast(pl.Int64 if feature.aggregate in WHOLE_AGGREGATES else pl.Float64)
    return columns


def divide_columns(numerator: np.ndarray, denominator: np.ndarray) -> np.ndarray:
    """`ratios.divide` for whole columns, with NaN for null."""
    with np.errstate(all="ignore"):
        quotient = numerator / denominator + 0.0
    return np.where(np.isfinite(quotient), quotient, np.nan)


def _numbers(cells: Ints) -> pl.Series:
    return pl.Series(cells.view(np.float64), nan_to_null=True)


def _as_numbers(column: pl.Series) -> pl.Series:
    if column.dtype == pl.Struct:
        return column.struct.field("number")
    return column.cast(pl.Float64) if column.dtype.is_numeric() else pl.Series(dtype=pl.Float64).clear(len(column))


def _picked(cells: Ints, dictionary: Dictionary, possible: set[Kind]) -> pl.Series:
    cell = pl.lit(pl.Series(cells))
    texts = dictionary.texts(pl.select(pl.when(cell >= TEXT).then(cell - TEXT)).to_series())
    if (texts.str.len_chars() > MAX_TEXT_LENGTH).any():
        texts = pl.Series([text and shorten(text) for text in texts])
    flags = pl.select(pl.when(cell.is_between(FALSE, TRUE)).then(cell == TRUE)).to_series()
    by_kind = pl.DataFrame({"number": _numbers(cells), "text": texts, "flag": flags})
    kinds = [kind for kind in KINDS if by_kind[kind].count()] or sorted(possible)[:1] or ["number"]
    if len(kinds) == 1:
        return by_kind[kinds[0]]
    return by_kind.select(pl.when(cell != MISSING).then(pl.struct(*KINDS))).to_series()
