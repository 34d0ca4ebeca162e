"""Learns what a sound application looks like. The limits are wide: they are for faults, not for drift."""

import math
from collections.abc import Collection, Mapping, Sequence

import numpy as np
import polars as pl

from lendstream.events.values import Scalar, fold
from lendstream.history.columns import kind_of
from lendstream.models.credit import encoding_kernels as kernels
from lendstream.models.credit.input_encoder import Input
from lendstream.models.input_checks import FieldProfile, InputProfile
from lendstream.models.reference import LEAST_CATEGORY_ROWS, common_values

# The share of the training applications that a check may flag: all `required` checks together, or one closed set.
_TOLERATED_SHARE = 0.001
# How far a number may lie beyond those seen, as a multiple of their scale.
_MARGIN = 3
_LEAST_ROWS_FOR_A_RANGE, _LEAST_ROWS_FOR_A_SET = 30, 100
_LARGEST_SET = 100


def learn_profile(
    fields: Mapping[str, pl.Series], model_fields: Collection[str], optional: Collection[str], private: Collection[str]
) -> InputProfile:
    """Learns each field's profile from columns that have a row for each application, in time order.

    The fields in `optional` are never required, and of those in `private` no text is kept.
    """
    # A name that few applications have may itself be personal.
    fields = {
        name: column for name, column in fields.items() if name in model_fields or column.count() >= LEAST_CATEGORY_ROWS
    }
    required = _always_present({name: column for name, column in fields.items() if name not in optional})
    profiles = {}
    for name, column in fields.items():
        kind, low, high, values = kind_of(column.dtype) or "text", None, None, None
        if kind == "number" and len(numbers := column.filter(column.is_finite())) >= _LEAST_ROWS_FOR_A_RANGE:
            low, high = _expected_range(*np.quantile(numbers.to_numpy(), [0, 0.5, 1], method="lower").tolist())
        if kind == "text" and name not in private:
            values = _closed_set(column.drop_nulls())
        profiles[name] = FieldProfile(kind=kind, required=name in required, min=low, max=high, values=values)
    return InputProfile(fields=profiles, fewest_fields=_fewest_fields([fields[name] for name in model_fields]))


def profile_of_inputs(inputs: Sequence[Input], rows: int) -> InputProfile:
    """The profile of a bundle of format 1, which stores none: as much as its credit model's inputs tell.

    `rows` is the number of applications that the model was trained on.
    """
    profiles: dict[str, FieldProfile] = {}
    all_missing_share = 1.0
    for item in inputs:
        if item.source != "field" or fold(item.name) in map(fold, profiles):
            continue
        # A term's mean is the share of the rows that are missing, or that have its category.
        missing_share = item.terms.get(kernels.MISSING, 0.0)
        known_share = sum(mean for shape, mean in item.terms.items() if shape >= kernels.EQUALS)
        present = rows * (1 - missing_share)
        low, high, values = None, None, None
        if item.kind == "number" and present >= _LEAST_ROWS_FOR_A_RANGE:
            low, high = _expected_range(item.knots[0], float(np.interp(0, item.scores, item.knots)), item.knots[-1])
        is_closed = known_share >= (1 - missing_share) * (1 - _TOLERATED_SHARE) and len(item.categories) > 1
        if item.kind == "text" and is_closed and present >= _LEAST_ROWS_FOR_A_SET:
            values = list[Scalar](item.categories)
        required = missing_share <= _TOLERATED_SHARE / 2
        profiles[item.name] = FieldProfile(kind=item.kind, required=required, min=low, max=high, values=values)
        all_missing_share *= missing_share
    return InputProfile(fields=profiles, fewest_fields=int(all_missing_share <= _TOLERATED_SHARE))


def _always_present(fields: Mapping[str, pl.Series]) -> set[str]:
    """The required fields. A few stray gaps do not make one optional: a model learns too little from them."""
    required: set[str] = set()
    lacking: pl.Series | None = None
    for name in sorted(fields, key=lambda name: fields[name].null_count()):
        column = fields[name]
        lacking = column.is_null() if lacking is None else lacking | column.is_null()
        if lacking.sum() > _TOLERATED_SHARE * len(column):
            break
        required.add(name)
    return required


def _fewest_fields(columns: Sequence[pl.Series]) -> int:
    """Half the number of these fields that nearly every application had."""
    if not columns:
        return 0
    counts = np.sum([column.is_not_null().to_numpy() for column in columns], axis=0)
    return math.ceil(float(np.quantile(counts, _TOLERATED_SHARE, method="lower")) / 2)


def _expected_range(lowest: float, typical: float, highest: float) -> tuple[float | None, float | None]:
    """The lowest and highest sound values, given those seen. None is no limit.

    A number that was never negative may not be. One that was never near zero may fall to a tenth of its lowest.
    """
    if lowest == highest:
        return (0 if lowest >= 0 else None), None
    margin = _MARGIN * max(highest - lowest, abs(lowest), abs(highest))
    low = lowest - margin if lowest < 0 else lowest / 10 if lowest > typical / 100 else 0
    return _rounded(low), _rounded(highest + margin)


def _rounded(limit: float) -> float | None:
    """Rounds to two digits, so that a limit does not give away the one applicant whose value set it."""
    return rounded if math.isfinite(rounded := float(f"{limit:.2g}")) else None


def _closed_set(present: pl.Series) -> list[Scalar] | None:
    """The common values, if they cover nearly all rows and the earlier half of the rows already had them.

    One value alone is no set: nothing is learnt from such a field, and it tends to gain a second with a new product.
    """
    common = common_values(present, _LARGEST_SET, LEAST_CATEGORY_ROWS)
    earlier = set(present[: len(present) // 2].unique())
    covered = sum(count for value, count in common.items() if value in earlier)
    if len(present) < _LEAST_ROWS_FOR_A_SET or len(common) < 2 or covered < (1 - _TOLERATED_SHARE) * len(present):
        return None
    return list[Scalar](sorted(common))
