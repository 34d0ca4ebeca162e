"""A history's applications as a table."""

import polars as pl

from lendstream.api.arguments import ConfigLike, HistoryLike, TimeLike, as_config, as_history
from lendstream.features.defaults import prepare_features
from lendstream.features.offline.feature_table import feature_table
from lendstream.history.labels import standing_applications
from lendstream.models.credit.training_table import read_training_table


def training_table(history: HistoryLike, config: ConfigLike = None, *, until: TimeLike | None = None) -> pl.DataFrame:
    """A row for each application, in time order: its ids, time, fields, features and labels.

    The features are the config's, or else the default set. A label is 1, 0, or null while it cannot be known.
    With `until`, the history is read as it was known then. Protected fields are in the table, though no model may
    read them.

    >>> table = ls.training_table("history", {"features": {"burden": {"expression": "amount / income"}}})
    >>> table.columns
    ['application_id', 'applicant_id', 'time', ..., 'income', ..., 'burden', 'credit', ..., 'mob6']
    """
    settings = as_config(config)
    events, features = prepare_features(as_history(history, until), settings)
    return read_training_table(events, settings, features)


def features_table(history: HistoryLike, config: ConfigLike = None) -> pl.DataFrame:
    """Just the `application_id` and the features of a training table, with each text as it was sent."""
    events, features = prepare_features(as_history(history), as_config(config))
    standing = standing_applications(events, ()).collect()
    return feature_table(events, features, applications=standing).select("application_id", *features)
