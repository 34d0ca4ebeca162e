"""Readable names for features that Lendstream derives."""

import re
from collections.abc import Container

from lendstream.config.features import APPLICANT, Velocity
from lendstream.features.rows import LABELS
from lendstream.times import format_duration

_MAX_STEM_LENGTH = 80


def name_for(feature: Velocity) -> str:
    """Such as `purchase_amount_sum_7d` or `applications_applicant_id_distinct_30d_by_device_id`."""
    words: list[str] = [] if feature.on == "activity" and (feature.where or feature.field) else [feature.on]
    for field, values in feature.choices.items():
        texts = [str(value) if isinstance(value, str) else str(value).replace("-", "minus") for value in values]
        words += [] if field == LABELS.get(feature.on) else [field]
        words += texts if len(texts) <= 2 else [texts[0], "to", texts[-1]]
    stem = "_".join([*words, feature.field or ""])[:_MAX_STEM_LENGTH]
    by = "" if feature.by == APPLICANT else f"by_{feature.by[:_MAX_STEM_LENGTH]}"
    name = f"{stem}_{feature.aggregate}_{format_duration(feature.window_ms)}_{by}"
    return re.sub(r"[\W_]+", "_", name.lower()).strip("_")


def unused(name: str, taken: Container[str]) -> str:
    candidate, number = name, 1
    while candidate in taken:
        number += 1
        candidate = f"{name}_{number}"
    return candidate


def ratio_name(numerator: str, denominator: str) -> str:
    """Says only how the denominator differs: `purchase_count_7d_over_30d`."""
    words = [word for word in denominator.split("_") if word not in numerator.split("_")]
    return f"{numerator}_over_{'_'.join(words) or 'all'}"
