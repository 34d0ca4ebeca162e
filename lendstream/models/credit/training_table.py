"""The training table that users get: the training set under plain column names, with every field and feature."""

import polars as pl

from lendstream.config import Config
from lendstream.config.features import TIME, FeatureSet
from lendstream.features.derived import UTC_TIME
from lendstream.features.offline.feature_table import feature_table, read_feature
from lendstream.history.labels import standing_applications
from lendstream.history.reader import History
from lendstream.models.credit.training_set import read_training_set
from lendstream.models.frames import IDS, table_column


def read_training_table(history: History, config: Config, features: FeatureSet, *, check: bool = True) -> pl.DataFrame:
    """With `check`, a feature over a field that the history lacks is refused."""
    dataset = read_training_set(history, config, {})
    values = feature_table(history, features, check=check, applications=standing_applications(history, ()).collect())
    columns = {name: dataset.outcomes[name] for name in IDS} | {TIME: dataset.outcomes[TIME].cast(UTC_TIME)}
    columns |= {table_column("field", name, features): column for name, column in dataset.fields.items()}
    columns |= {table_column("feature", name, features): read_feature(values.get_column(name)) for name in features}
    return pl.DataFrame(columns).hstack(dataset.outcomes.select(dataset.targets))
