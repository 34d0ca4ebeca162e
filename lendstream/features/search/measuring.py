"""Measures finished feature sets, computed as `train` will compute them."""

from dataclasses import dataclass

import numpy as np
import polars as pl

from lendstream.config.features import FeatureSet
from lendstream.features.kernels import Floats
from lendstream.features.offline.feature_table import feature_table
from lendstream.features.offline.field_values import Sent, as_commonest_kind
from lendstream.features.search.boosting import Judge
from lendstream.features.search.information import Binning
from lendstream.features.search.loans import Loans, Split, as_model_input
from lendstream.history.columns import KINDS, kind_of
from lendstream.history.reader import History
from lendstream.stats import auc


@dataclass(frozen=True)
class Measurement:
    features: int
    auc: float
    mean_information_value: float | None


def feature_matrix(history: History, features: FeatureSet, loans: Loans) -> Floats:
    """A row for each loan and a column for each feature. Categories are numbered."""
    table = feature_table(history, features, applications=loans.applications)
    columns = [as_model_input(as_commonest_kind(_by_kind(table[name]))) for name in features]
    return np.column_stack([np.empty((len(loans), 0)), *columns])


def _by_kind(column: pl.Series) -> Sent:
    if column.dtype == pl.Struct:
        return {kind: column.struct.field(kind) for kind in KINDS}
    return {kind_of(column.dtype) or "number": column}


def measure(columns: Floats, split: Split, judge: Judge) -> Measurement:
    """On the test loans. A small lender has none, so its figures come from the loans that the set was chosen on."""
    bad, scored = split.loans.bad, split.tested if split.tested.any() else split.unseen
    values = [
        Binning.fit(column[~scored], bad[~scored]).recount(column[scored], bad[scored]).information_value()
        for column in columns.T
    ]
    ranked = auc(bad[scored], judge.predict(columns)[scored])
    return Measurement(len(values), ranked, float(np.mean(values)) if values else None)
