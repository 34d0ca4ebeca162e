"""The loan book: a row per application, with what the model may read and what became of it."""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np
import polars as pl

from lendstream.config import Config
from lendstream.config.credit import CreditSettings
from lendstream.config.features import FeatureSet, Ratio
from lendstream.events import topics
from lendstream.history.columns import attribute_column, attributes_among
from lendstream.history.labels import TARGETS, credit_labels, standing_applications
from lendstream.history.reader import History
from lendstream.models.credit.encoder import column_name
from lendstream.models.credit.kernels import Floats, Indexes

_PROTECTED = "protected, or derived from a protected attribute"
_EXCLUDED = "named in `credit.exclude`, or derived from what is"
_CLICKSTREAM = "clickstream, which `credit.exclude_clickstream` excludes"


@dataclass(frozen=True)
class Book:
    """All tables have the same rows, in time order."""

    outcomes: pl.DataFrame
    """application_id, applicant_id, time, and each target where it is known."""
    inputs: pl.DataFrame
    groups: pl.DataFrame
    """The protected fields. Only the fairness report reads them."""
    withheld: dict[str, str]
    """Why each column that the settings keep from the model is kept from it."""
    notes: list[str]

    def __len__(self) -> int:
        return len(self.outcomes)

    @property
    def labels(self) -> Floats:
        return self.outcomes.select(pl.col(TARGETS).cast(pl.Float32)).to_numpy(order="c", writable=True)

    @property
    def applicants(self) -> Indexes:
        return self.outcomes["applicant_id"].rank("dense").to_numpy().astype(np.intp) - 1

    def target(self, name: str) -> Floats:
        return self.outcomes[name].to_numpy().astype(np.float32)

    def part(self, rows: slice | Indexes) -> Self:
        groups = self.groups[rows] if self.groups.width else self.groups
        return replace(self, outcomes=self.outcomes[rows], inputs=self.inputs[rows], groups=groups)


def read_book(history: History, config: Config, features: FeatureSet, feature_values: pl.DataFrame) -> Book:
    labels = credit_labels(history, config.labels)
    notes = list(labels.notes)
    outcomes = _without_young_draws(labels.table, history, config, notes)
    fields = _fields(standing_applications(history).collect(), notes)
    by_application = feature_values.unique("application_id", keep="first", maintain_order=True)
    joined = outcomes.select("application_id").join(
        by_application, on="application_id", how="left", maintain_order="left"
    )
    settings = config.credit
    known = {*features, *fields, *history.attributes(topics.ACTIVITY), *history.attributes(topics.OUTCOMES)}
    for key, name in settings.unmatched(known):
        notes.append(f"`credit.{key}` names {name!r}, but no attribute or feature is called so. Check its spelling.")
    columns = [
        *(
            (column.rename(column_name("field", name)), _cause_for_name(name, settings))
            for name, column in fields.items()
        ),
        *(
            (
                _of_one_kind(joined.get_column(name)).rename(column_name("feature", name)),
                _cause_for_feature(name, features, settings),
            )
            for name in features
        ),
    ]
    return Book(
        outcomes,
        inputs=pl.DataFrame([column for column, cause in columns if cause is None]),
        groups=pl.DataFrame([column for name, column in fields.items() if settings.protects(name)]),
        withheld={column.name: cause for column, cause in columns if cause},
        notes=notes,
    )


def _fields(applications: pl.DataFrame, notes: list[str]) -> dict[str, pl.Series]:
    """A field that takes several kinds of value keeps its commonest kind."""
    fields: dict[str, pl.Series] = {}
    for kind, name in sorted(attributes_among(applications.columns), key=lambda attribute: attribute[::-1]):
        column = applications.get_column(attribute_column(kind, name)).rename(column_name("field", name))
        if name in fields:
            column, rarer = sorted([fields[name], column], key=pl.Series.null_count)
            if rarer.count():
                notes.append(f"{name}: {rarer.count():,} values are of another kind than most, and count as missing.")
        fields[name] = column
    return fields


def _of_one_kind(feature: pl.Series) -> pl.Series:
    return min(feature.struct.unnest(), key=pl.Series.null_count) if feature.dtype == pl.Struct else feature


def _cause_for_name(name: str, settings: CreditSettings) -> str | None:
    return _PROTECTED if settings.protects(name) else _EXCLUDED if settings.excludes(name) else None


def _cause_for_feature(name: str, features: FeatureSet, settings: CreditSettings) -> str | None:
    feature = features[name]
    if isinstance(feature, Ratio):
        causes = [_cause_for_feature(part, features, settings) for part in feature.ratio]
    else:
        causes = [_cause_for_name(field, settings) for field in [*feature.fields, feature.by]]
        causes.append(_CLICKSTREAM if settings.exclude_clickstream and feature.on == "activity" else None)
    return next(filter(None, [_cause_for_name(name, settings), *causes]), None)


def _without_young_draws(outcomes: pl.DataFrame, history: History, config: Config, notes: list[str]) -> pl.DataFrame:
    """A young cohort has labels only for those who drew, which would inflate the rate of drawing."""
    time = pl.col("time")
    for target, horizon_ms in (("draw_30", config.labels.draw_30_ms), ("draw_90", config.labels.draw_90_ms)):
        young, label = time + horizon_ms > history.watched_until(time), pl.col(target)
        pending = outcomes.filter(young & (pl.col("credit") == 1) & label.is_null())
        if len(pending) and (early := len(outcomes.filter(young & label.is_not_null()))):
            notes.append(f"{target}: {early:,} loans of the same young cohorts go too, or the rate would be inflated.")
            outcomes = outcomes.with_columns(pl.when(~young).then(label))
    return outcomes
