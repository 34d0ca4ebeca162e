"""The features of every application in a history, as the worker would have computed them."""

from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np
import polars as pl

from lendstream.config.features import TIME, FeatureSet, Velocity, formula_fields, velocities
from lendstream.events.topics import APPLICATIONS
from lendstream.features.derived import DerivedFeatures
from lendstream.features.fields import MAX_TEXT_LENGTH, kept_text
from lendstream.features.kernels import Ints
from lendstream.features.kernels.cells import FALSE, MISSING, TEXT, TRUE
from lendstream.features.offline.entity_events import VERSION_KEY, Dictionary, load_events
from lendstream.features.offline.field_checks import check_fields
from lendstream.features.offline.field_values import field_kinds, sent_values
from lendstream.features.offline.formula_kinds import with_kinds
from lendstream.features.program import PICKING_AGGREGATES, WHOLE_AGGREGATES, aggregated_column, columns_of
from lendstream.history.columns import KINDS, Kind
from lendstream.history.reader import History
from lendstream.history.typed_columns import read_column, split_kinds


def feature_table(
    history: History, features: FeatureSet, *, check: bool = True, applications: pl.DataFrame | None = None
) -> pl.DataFrame:
    """A row for each version of each application, in the order of `history.scan`, or for each row of `applications`.

    The columns are `application_id`, `applicant_id`, `revision` and the features. `applications` needs the first three
    and `time`. A `first` or `last` whose values are of several types is a struct of `number`, `text` and `flag`.
    With `check`, a feature over a field that the history lacks is refused.
    """
    if check:
        check_fields(history, features)
    features = with_kinds(history, features)
    groups: defaultdict[tuple[str, str], dict[str, Velocity]] = defaultdict(dict)
    for name, feature in velocities(features).items():
        groups[feature.on, feature.by][name] = feature
    if applications is None:
        applications = history.scan(APPLICATIONS, ()).select(*VERSION_KEY, "time").collect()

    columns = {name: applications[name] for name in VERSION_KEY}
    # One group's serial stretches leave room for another. More at a time would only take more memory.
    with ThreadPoolExecutor(2) as pool:
        for found in pool.map(partial(_group_columns, history, applications), groups, groups.values()):
            columns |= found
    versions = with_fields(history, applications, formula_fields(features))

    def sent(name: str) -> list[pl.Series]:
        if name in features:
            return split_kinds(columns[name])
        return [versions[TIME]] if name == TIME else sent_values(versions, APPLICATIONS, name)

    columns |= DerivedFeatures(features).on_columns(sent, len(applications))
    return pl.DataFrame({name: columns[name] for name in [*VERSION_KEY, *features]})


def with_fields(history: History, applications: pl.DataFrame, fields: list[str]) -> pl.DataFrame:
    """The keys and times of these versions of applications, and a column for each kind of each field."""
    versions = applications.select(*VERSION_KEY, TIME)
    if not fields:
        return versions
    attributes = history.scan(APPLICATIONS, fields).drop(TIME)
    return versions.lazy().join(attributes, VERSION_KEY, "left", maintain_order="left").collect()


def read_feature(feature: pl.Series) -> pl.Series:
    """A column of the table as a model reads it: of one kind, and with one spelling of each text."""
    return read_column(split_kinds(feature)).values


def _group_columns(
    history: History, applications: pl.DataFrame, source: tuple[str, str], group: dict[str, Velocity]
) -> dict[str, pl.Series]:
    """Features that share a topic and an entity read the same events."""
    (topic, by), definitions = source, list(group.values())
    picked = {aggregated_column(f.field or "", f.aggregate) for f in definitions if f.aggregate in PICKING_AGGREGATES}
    events = load_events(history, applications, topic, by, columns_of(definitions), picked)
    columns = {}
    for (name, feature), cells in zip(group.items(), events.evaluate(definitions), strict=True):
        if feature.aggregate in PICKING_AGGREGATES:
            field = feature.field or ""
            columns[name] = _picked(field, cells, events.dictionary, field_kinds(history, topic, field))
        else:
            columns[name] = _numbers(cells).cast(pl.Int64 if feature.aggregate in WHOLE_AGGREGATES else pl.Float64)
    return columns


def _numbers(cells: Ints) -> pl.Series:
    return pl.Series(cells.view(np.float64), nan_to_null=True)


def _picked(field: str, cells: Ints, dictionary: Dictionary, possible: set[Kind]) -> pl.Series:
    cell = pl.lit(pl.Series(cells))
    texts = dictionary.texts(pl.select(pl.when(cell >= TEXT).then(cell - TEXT)).to_series())
    if (texts.str.len_chars() > MAX_TEXT_LENGTH).any():
        texts = pl.Series([text and kept_text(field, text) for text in texts])
    flags = pl.select(pl.when(cell.is_between(FALSE, TRUE)).then(cell == TRUE)).to_series()
    by_kind = pl.DataFrame({"number": _numbers(cells), "text": texts, "flag": flags})
    kinds = [kind for kind in KINDS if by_kind[kind].count()] or sorted(possible)[:1] or ["number"]
    if len(kinds) == 1:
        return by_kind[kinds[0]]
    return by_kind.select(pl.when(cell != MISSING).then(pl.struct(*KINDS))).to_series()
