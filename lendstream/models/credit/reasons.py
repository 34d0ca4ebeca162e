"""Prepares the reasons: the reference group's typical values, each input's words, and its usual effects."""

import re

import numpy as np
import polars as pl

from lendstream.config.credit import CreditSettings
from lendstream.config.features import FeatureSet, Velocity
from lendstream.events.values import Value
from lendstream.features.naming import describe
from lendstream.models.credit import encoding_kernels as kernels
from lendstream.models.credit.description import Wording
from lendstream.models.credit.encoding_kernels import Floats
from lendstream.models.credit.input_encoder import Input
from lendstream.models.credit.recipes import Model

_WORD_BREAK = re.compile(r"_+|(?<=[a-z])(?=[A-Z0-9])|(?<=[0-9])(?=[A-Z][a-z])")
_BACKGROUND_ROWS = 24
_OBSERVED_ROWS = 5000


def word_inputs(
    inputs: list[Input], group: pl.DataFrame, features: FeatureSet, settings: CreditSettings
) -> list[Wording]:
    """The wording of each input's reason. `group` holds the inputs of the reference group."""
    wordings = []
    for item in inputs:
        feature = features[item.name] if item.source == "feature" else None
        wordings.append(
            Wording(
                label=label_of(item, features, settings),
                typical=_typical(item, group.get_column(item.column)),
                in_seconds=isinstance(feature, Velocity) and feature.aggregate.startswith("since_"),
                text=settings.reason_text(item.name),
            )
        )
    return wordings


def label_of(item: Input, features: FeatureSet, settings: CreditSettings) -> str:
    if (label := settings.reason_label(item.name)) is not None:
        return label
    if item.source == "feature":
        return describe(item.name, features)
    return _WORD_BREAK.sub(" ", item.name).lower()


def usual_effects(model: Model, values: Floats, reference: Floats, seed: int) -> Floats:
    """For each input and bin, how far a value in that bin moves the log-odds of default from the reference value's.

    It is a mean over a few random applicants.
    """
    random = np.random.default_rng(seed)
    background = values[random.integers(len(values), size=_BACKGROUND_ROWS)]
    observed = values[random.permutation(len(values))[:_OBSERVED_ROWS]]
    observed_bins = kernels.to_bins(observed, model.encoder.is_category)
    effects = np.empty((len(reference), kernels.BINS + 1), np.float32)
    for index, item in enumerate(model.encoder.inputs):
        # An observed value stands for its bin, and its neighbours for a bin that has none.
        bins, firsts = np.unique(observed_bins[:, index], return_index=True)
        probes = dict(zip(bins.tolist(), observed[firsts, index].tolist(), strict=True))
        if item.kind != "number":
            probes |= {code: code for code in range(len(item.categories) + 1)}
        probes = dict(sorted((probes | {kernels.BINS: np.nan}).items()))
        trials = np.tile(background, (len(probes) + 1, 1))
        trials[:, index] = np.repeat([*probes.values(), reference[index]], len(background))
        risks = model.log_odds(trials)[:, -1].reshape(-1, len(background)).mean(axis=1)
        effects[index] = np.interp(np.arange(kernels.BINS + 1), list(probes), risks[:-1] - risks[-1])
    return effects


def _typical(item: Input, column: pl.Series) -> Value:
    present = column.filter(column.is_finite() if item.kind == "number" else column.is_in(item.categories))
    if present.is_empty() or column.null_count() > len(column) / 2:
        return None
    typical: Value = present.sort()[len(present) // 2] if item.kind == "number" else present.mode().sort()[0]
    return typical
