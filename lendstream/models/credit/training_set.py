"""The credit model's training set: a row for each application, with its inputs and its labels."""

from dataclasses import dataclass, field, replace
from typing import Self, get_args

import numpy as np
import polars as pl
from numpy.typing import NDArray

from lendstream.config import Config
from lendstream.config.credit import is_age, is_protected
from lendstream.config.features import FeatureSet, Topic
from lendstream.config.fields import FieldSettings
from lendstream.errors import UserError, nearest
from lendstream.events import topics
from lendstream.events.values import fold
from lendstream.features.offline.feature_table import feature_table, read_feature
from lendstream.features.withholding import cause_for_feature, cause_for_name
from lendstream.history.labels import credit_labels, standing_applications, targets_in
from lendstream.history.outputs import standing_scores
from lendstream.history.reader import History
from lendstream.history.typed_columns import columns_of, read_column
from lendstream.models.attributes import names_to_read
from lendstream.models.credit.encoding_kernels import Doubles, Floats, Indexes
from lendstream.models.credit.implied_directions import implied_directions
from lendstream.models.credit.input_encoder import column_name, split_column

EXPLORE_SHARE = "explore_share"
_AGAINST_DIRECTION = "computed from an input with a declared direction, which could not hold beside it"
_UNORDERED_AGE = "an age that is no number, so those of 62 and over cannot be kept from losing by it"


@dataclass(frozen=True)
class Explored:
    """The random cell's loans whose longest target is known."""

    rows: Indexes
    defaults: Doubles
    weights: Doubles
    """How many declined applications each stands for."""


@dataclass(frozen=True)
class TrainingSet:
    """Applications with their inputs and labels. All its tables have the same rows, in time order."""

    outcomes: pl.DataFrame
    """application_id, applicant_id, time, each target where it is known, and `explore_share` if it was explored."""
    fields: dict[str, pl.Series]
    """Every field of the applications, by name, whether the model may read it or not."""
    inputs: pl.DataFrame
    """The fields and features that the model may read."""
    withheld: dict[str, str]
    """Why each column that the settings keep from the model is kept from it."""
    notes: list[str]
    protected: list[str]
    """The fields that the fairness report compares groups by."""
    special: dict[str, list[float]] = field(default_factory=dict)
    """The declared special codes, by column."""
    ages: dict[str, int] = field(default_factory=dict)
    """The columns that hold a person's age: 1 where a higher value is older, and -1 where it is younger."""
    features: dict[str, pl.Series] = field(default_factory=dict)
    """Every feature, by name, whether the model may read it or not."""
    implied: dict[str, int] = field(default_factory=dict)
    """The direction of each column that is computed from an input with a declared one."""
    meanings: dict[str, str] = field(default_factory=dict)
    loans: pl.DataFrame = field(default_factory=pl.DataFrame)
    is_lifetime: bool = False
    """These three are as in `CreditLabels`, and of the whole history."""

    def __len__(self) -> int:
        return len(self.outcomes)

    @property
    def targets(self) -> list[str]:
        return targets_in(self.outcomes)

    @property
    def labels(self) -> Floats:
        return self.outcomes.select(pl.col(self.targets).cast(pl.Float32)).to_numpy(order="c", writable=True)

    @property
    def applicants(self) -> Indexes:
        return self.outcomes["applicant_id"].rank("dense").to_numpy().astype(np.intp) - 1

    def target(self, name: str) -> Floats:
        return self.outcomes[name].to_numpy().astype(np.float32)

    @property
    def is_explored(self) -> NDArray[np.bool_]:
        shares = self.outcomes.get_column(EXPLORE_SHARE, default=None)
        return np.zeros(len(self), bool) if shares is None else shares.is_not_null().to_numpy()

    def explored(self, target: str) -> Explored | None:
        """None if no loan of the random cell has that label."""
        labels = self.target(target).astype(np.float64)
        if not len(rows := np.flatnonzero(self.is_explored & ~np.isnan(labels))):
            return None
        return Explored(rows, labels[rows], 1 / self.outcomes[EXPLORE_SHARE].to_numpy()[rows])

    def title(self, target: str) -> str:
        """What the report calls a target."""
        return "lifetime default" if self.is_lifetime and target.startswith("mob") else target

    def part(self, rows: slice | Indexes) -> Self:
        fields = {name: column[rows] for name, column in self.fields.items()}
        features = {name: column[rows] for name, column in self.features.items()}
        return replace(self, outcomes=self.outcomes[rows], inputs=self.inputs[rows], fields=fields, features=features)


def read_training_set(history: History, config: Config, features: FeatureSet) -> TrainingSet:
    labels = credit_labels(history, config.labels)
    notes, settings = list(labels.notes), config.credit
    outcomes = _without_young_draws(labels.table, history, config, notes)
    names = names_to_read(history, topics.APPLICATIONS, [*config.fields, *settings.reported_fields])
    if rare := len(history.attributes(topics.APPLICATIONS)) - len(names):
        notes.append(f"The credit model leaves out {rare:,} fields that very few applications have.")
    applications = standing_applications(history, names).collect()
    fields = _read_fields(applications, names, config, notes)
    values = feature_table(history, features, check=False, applications=applications)
    known = {*features, *(name for topic in get_args(Topic) for name in history.attributes(topic))}
    for key, name in settings.unmatched(known):
        advice = f"Did you mean {close!r}?" if (close := nearest(name, known)) else "Check its spelling."
        notes.append(f"`credit.{key}` names {name!r}, but no attribute or feature is called so. {advice}")
    columns = {column_name("field", name): column for name, column in fields.items()}
    columns |= {column_name("feature", name): read_feature(values.get_column(name)) for name in features}
    causes = {column_name("field", name): cause_for_name(name, settings) for name in fields}
    causes |= {column_name("feature", name): cause_for_feature(name, features, settings) for name in features}
    ages = {}
    for name, column in columns.items():
        if causes[name] is None and is_age(split_column(name)[1]):
            if column.dtype.is_numeric():
                ages[name] = _direction_of_age(column)
            else:
                causes[name] = _UNORDERED_AGE
    computed = {name: columns[column_name("feature", name)] for name in features}
    implied = {}
    for name, direction in implied_directions(fields, computed, outcomes["time"], features, settings).items():
        if direction and settings.direction(name) != -direction:
            implied[column_name("feature", name)] = direction
        else:
            causes[column_name("feature", name)] = _AGAINST_DIRECTION
    special = {fold(name): section.special for name, section in config.fields.items()}
    return TrainingSet(
        _with_explore_shares(outcomes, history),
        fields=fields,
        inputs=pl.DataFrame({name: column for name, column in columns.items() if causes[name] is None}),
        withheld={name: cause for name, cause in causes.items() if cause},
        notes=notes,
        protected=[name for name in fields if is_protected(name) or settings.protects(name)],
        special={column_name("field", name): special.get(fold(name), []) for name in fields},
        ages=ages,
        features=computed,
        implied=implied,
        meanings=labels.meanings,
        loans=labels.loans,
        is_lifetime=labels.is_lifetime,
    )


def _with_explore_shares(outcomes: pl.DataFrame, history: History) -> pl.DataFrame:
    key = ["applicant_id", "application_id"]
    scores = history.outputs(topics.CREDIT_SCORES).select(*key, "time", "revision", EXPLORE_SHARE)
    shares = standing_scores(scores, outcomes.lazy()).filter(pl.col(EXPLORE_SHARE) > 0).select(*key, EXPLORE_SHARE)
    return outcomes.join(shares.collect(), on=key, how="left", maintain_order="left")


def _direction_of_age(column: pl.Series) -> int:
    """A year or a date of birth is lower for the older, and so is a count of days that runs back from today."""
    middle = float(np.nanmedian(column.cast(pl.Float64).to_numpy())) if column.count() else 0.0
    return -1 if middle < 0 or 1900 <= middle <= 2100 or middle > 1e6 else 1


def _read_fields(
    applications: pl.DataFrame, names: list[str], config: Config, notes: list[str]
) -> dict[str, pl.Series]:
    sections = {fold(name): settings for name, settings in config.fields.items()}
    fields = {}
    for name in names:
        settings = sections.get(fold(name), FieldSettings())
        column = read_column(columns_of(applications, name), settings.declared_kind)
        if column.unreadable and not column.values.count():
            raise UserError(
                f"[fields.{name}] has the field read as a {column.kind}, but none of its {column.unreadable:,} values "
                "can be. Correct its `kind`, `min` and `max`."
            )
        if column.unreadable:
            notes.append(
                f"{name}: {column.unreadable:,} values cannot be read as a {column.kind}, and count as missing. Live, "
                f"such a value is an input issue, unless `missing` under [fields.{name}] lists it."
            )
        fields[name] = column.values
    return fields


def _without_young_draws(outcomes: pl.DataFrame, history: History, config: Config, notes: list[str]) -> pl.DataFrame:
    """Removes the draw labels of recent cohorts. Only those who drew have one yet, which would inflate the rate."""
    time = pl.col("time")
    for target, horizon_ms in (("draw_30", config.labels.draw_30_ms), ("draw_90", config.labels.draw_90_ms)):
        young, label = time + horizon_ms > history.watched_until(time), pl.col(target)
        pending = outcomes.filter(young & (pl.col("credit") == 1) & label.is_null())
        if len(pending) and (early := len(outcomes.filter(young & label.is_not_null()))):
            notes.append(f"{target}: {early:,} loans of the same young cohorts go too, or the rate would be inflated.")
            outcomes = outcomes.with_columns(pl.when(~young).then(label))
    return outcomes
