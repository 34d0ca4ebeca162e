"""Prepares a model's reasons: each input's words, which inputs count as one, and the reference group's scores."""

import re
from collections.abc import Callable, Sequence

import numpy as np
import polars as pl

from lendstream.config.credit import CreditSettings, ReasonSettings
from lendstream.config.features import FeatureSet, Ratio, Velocity
from lendstream.events.values import Value
from lendstream.features import naming
from lendstream.models.credit import encoding_kernels as kernels
from lendstream.models.credit.description import DEFAULT, Description, Factor, Stages, Wording
from lendstream.models.credit.encoding_kernels import Floats
from lendstream.models.credit.field_names import label_of, stem_of
from lendstream.models.credit.input_encoder import Encoder, Input
from lendstream.models.credit.reason_writer import slug

Risk = Callable[[Floats], Floats]
"""The log-odds of default for each row of values."""

_WINDOW_WORDS = re.compile(r" in the last (?:[0-9]+ )?(?:day|hour|minute|second)s?")
_WINDOW_NAME = re.compile(r"_[0-9]+[dhms](?=_by_|$)")
_BACKGROUND_ROWS, _OBSERVED_ROWS = 24, 5000
# Fields whose names differ only in their numbers are one series if they also move together.
_SERIES_CORRELATION, _SHORTEST_SERIES_NAME = 0.2, 3
_LARGEST_USUAL_COUNT = 50
# In log-odds. Values whose effects differ by less score alike.
_SAME_EFFECT = 0.01


def describe(
    name: str,
    stages: Stages,
    encoder: Encoder,
    risk: Risk,
    table: pl.DataFrame,
    features: FeatureSet,
    settings: CreditSettings,
) -> Description:
    """Describes a model. `table` holds the inputs of all applicants, who are the reasons' reference group."""
    description = Description(name=name, stages=stages, inputs=encoder.inputs, scale=settings.points)
    if DEFAULT not in stages:
        return description
    wordings = [_wording(item, item.read(table), features) for item in encoder.inputs]
    reference = encoder.values_of_rows([[wording.typical for wording in wordings]])[0]
    table = table.gather_every(1 + len(table) // _OBSERVED_ROWS)
    observed = encoder.values_of_table(table)
    risks, factors = risk(observed), []
    for group in _related(encoder.inputs, wordings, observed, settings):
        typical = observed.copy()
        typical[:, group] = reference[group]
        factors.append(Factor(inputs=group, average=round(float((risks - risk(typical)).mean(dtype=np.float64)), 6)))
    usual_effects, bins = _usual_effects(encoder, risk, observed, reference), encoder.bins(observed)
    for index, item in enumerate(encoder.inputs):
        if wordings[index].typical is None and item.kind == "number":
            middle = _last_as_safe_as_median(item, item.read(table), usual_effects[index, bins[:, index]])
            wordings[index] = wordings[index].model_copy(update={"middle": middle})
    return description.model_copy(
        update={
            "wordings": wordings,
            "usual_effects": usual_effects.astype(np.float64).round(4).tolist(),
            "factors": factors,
            "words": ReasonSettings(reason_labels=settings.reason_labels, reason_texts=settings.reason_texts),
        }
    )


def _wording(item: Input, column: pl.Series, features: FeatureSet) -> Wording:
    present = column.filter(column.is_finite() if item.kind == "number" else column.is_in(item.categories))
    middle: Value = None
    if len(present):
        middle = present.sort()[len(present) // 2] if item.kind == "number" else present.mode().sort()[0]
    feature = features[item.name] if item.source == "feature" else None
    is_count = isinstance(middle, int | float) and item.kind == "number" and 0 <= middle <= _LARGEST_USUAL_COUNT
    is_count = is_count and bool((present.cast(pl.Float64) % 1 == 0).all())
    label, stem = _words(item.name, features) if feature else _plain_words(item.name, is_count)
    return Wording(
        label=label,
        stem=stem,
        typical=None if column.null_count() > len(column) / 2 else middle,
        in_seconds=isinstance(feature, Velocity) and feature.aggregate.startswith("since_"),
    )


def _last_as_safe_as_median(item: Input, column: pl.Series, effects: Floats) -> float | None:
    """Going from the median towards more risk, the last value before risk does rise. None if it never does."""
    values = column.cast(pl.Float64).to_numpy()
    present = np.flatnonzero(np.isfinite(values))
    riskier_half = present[np.argsort(values[present] * item.direction, kind="stable")][len(present) // 2 :]
    rises = np.flatnonzero(effects[riskier_half] > effects[riskier_half[:1]] + _SAME_EFFECT)
    return float(values[riskier_half[rises[0] - 1]]) if len(rises) else None


def _plain_words(name: str, is_count: bool = False) -> tuple[str, str]:
    return label_of(name, is_count=is_count), stem_of(name)


def _words(name: str, features: FeatureSet) -> tuple[str, str]:
    """A feature's label, and the start of its codes. Neither names the window, so all windows share them."""
    feature = features[name]
    if isinstance(feature, Ratio):
        (top, top_stem), (bottom, bottom_stem) = (_words(part, features) for part in feature.ratio)
        if top_stem == bottom_stem:
            return f"{top}, compared with other periods,", f"{top_stem}_trend"
        return f"{top}, compared with {bottom},", slug(name)
    if not isinstance(feature, Velocity):
        return _plain_words(name)
    label = _WINDOW_WORDS.sub("", naming.describe(name, features))
    # "Actions" is the word for any event of a person, which a customer would not know.
    label = re.sub(r"\bof actions\b", "of account transactions" if feature.field else "of account activities", label)
    if not feature.aggregate.startswith("since_"):
        label = f"recent {label}"
    return label, _WINDOW_NAME.sub("", naming.name_for(feature))


def _related(
    inputs: Sequence[Input], wordings: list[Wording], observed: Floats, settings: CreditSettings
) -> list[list[int]]:
    """The groups of inputs that count as one reason: one statistic over several windows, or a series of fields."""
    groups: dict[tuple[str, str], list[int]] = {}
    for index, (item, wording) in enumerate(zip(inputs, wordings, strict=True)):
        if not item.affects_risk:
            continue
        stem = wording.stem or ""
        key: tuple[str, str] = item.source, stem
        series = ("series", re.sub(r"[0-9_]+", "", stem))
        if declared := settings.reason_group(item.name):
            key = "declared", declared
        elif item.source == "field" and len(series[1]) >= _SHORTEST_SERIES_NAME:
            others = groups.get(series, [])
            if not others or any(
                inputs[other].name == item.name or _move_together(observed[:, index], observed[:, other])
                for other in others
            ):
                key = series
        groups.setdefault(key, []).append(index)
    return list(groups.values())


def _move_together(one: Floats, other: Floats) -> bool:
    both = ~np.isnan(one + other)
    one, other = one[both], other[both]
    return bool(both.any() and np.ptp(one) and np.ptp(other) and np.corrcoef(one, other)[0, 1] >= _SERIES_CORRELATION)


def _usual_effects(encoder: Encoder, risk: Risk, observed: Floats, reference: Floats) -> Floats:
    """For each input and bin, how far a value in that bin moves the log-odds of default from the typical value's.

    It is a mean over a few applicants.
    """
    background = observed[:: 1 + len(observed) // _BACKGROUND_ROWS]
    observed_bins = encoder.bins(observed)
    effects = np.zeros((len(reference), kernels.BINS + 1), np.float32)
    for index, item in enumerate(encoder.inputs):
        if not item.affects_risk:
            continue
        # An observed value stands for its bin, and its neighbours for a bin that has none.
        bins, firsts = np.unique(observed_bins[:, index], return_index=True)
        probes = dict(zip(bins.tolist(), observed[firsts, index].tolist(), strict=True))
        if item.kind != "number":
            probes |= {code: code for code in range(min(len(item.categories) + 1, kernels.BINS))}
        probes = dict(sorted((probes | {kernels.BINS: np.nan}).items()))
        trials = np.tile(background, (len(probes) + 1, 1))
        trials[:, index] = np.repeat([*probes.values(), reference[index]], len(background))
        risks = risk(trials).reshape(-1, len(background)).mean(axis=1)
        probed = list(probes)[:-1] or [0]
        effects[index] = np.interp(np.arange(kernels.BINS + 1), probed, risks[: len(probed)] - risks[-1])
        effects[index, kernels.BINS] = risks[-2] - risks[-1]
    return effects
