"""Puts features into words: names for those that Lendstream derives, and a plain description of any."""

import re
from collections.abc import Container

from lendstream.config.features import APPLICANT, FeatureSet, Ratio, Velocity
from lendstream.events.values import Scalar
from lendstream.features.fields import LABELS
from lendstream.times import format_duration

_MAX_STEM_LENGTH = 80
_NOUNS = {"activity": "action", "applications": "application", "outcomes": "outcome"}
_UNITS = {"d": "day", "h": "hour", "m": "minute", "s": "second"}
_FIELDS = {APPLICANT: "applicant", "application_id": "application"}
_PHRASES = {
    "count": "number of {events}",
    "sum": "total {field} of {events}",
    "mean": "average {field} of {events}",
    "min": "lowest {field} of {events}",
    "max": "highest {field} of {events}",
    "std": "variation in {field} of {events}",
    "median": "median {field} of {events}",
    "decayed_sum": "total {field}, weighted towards the latest, of {events}",
    "trend": "daily trend in {field} of {events}",
    "distinct": "number of different {field} values among {events}",
    "first": "{field} of the earliest {event}",
    "last": "{field} of the latest {event}",
    "since_first": "time since the earliest {event}",
    "since_last": "time since the latest {event}",
}


def name_for(feature: Velocity) -> str:
    """A name such as `purchase_amount_sum_7d` or `applications_applicant_id_distinct_30d_by_device_id`."""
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
    """A ratio's name, which says only how the denominator differs: `purchase_count_7d_over_30d`."""
    words = [word for word in denominator.split("_") if word not in numerator.split("_")]
    return f"{numerator}_over_{'_'.join(words) or 'all'}"


def describe(name: str, features: FeatureSet) -> str:
    """What a feature is, such as "total amount of purchase actions in the last 7 days"."""
    feature = features[name]
    if isinstance(feature, Velocity):
        return _describe_velocity(feature)
    if not isinstance(feature, Ratio):
        return name.replace("_", " ")
    # Naming a ratio's own ratios keeps the sentence short however deep they go.
    parts = (part if isinstance(features[part], Ratio) else describe(part, features) for part in feature.ratio)
    return ", divided by ".join(parts)


def _describe_velocity(feature: Velocity) -> str:
    choices = feature.choices
    noun = _NOUNS[feature.on]
    if labels := choices.pop(LABELS.get(feature.on, ""), None):
        noun = f"{_either(labels)} {noun}"
    traits = [f"{_words(field)} {_either(values)}" for field, values in choices.items()]
    for field, comparison in feature.comparisons.items():
        bounds = (f"{_words(key)} {bound:,.15g}" for key, bound in comparison.model_dump().items())
        traits.append(f"{_words(field)} {' and '.join(bounds)}")
    if feature.by != APPLICANT:
        traits.append(f"the same {_words(feature.by)}")
    qualifier = f" with {' and '.join(traits)}" if traits else ""
    field = _FIELDS.get(feature.field or "") or _words(feature.field or "")
    phrase = _PHRASES[feature.aggregate]
    if feature.aggregate == "distinct" and field in ("action", "outcome", *_FIELDS.values()):
        phrase = "number of different {field}s" + (" among {events}" if labels or traits or field != noun else "")
    words = phrase.format(field=field, event=noun + qualifier, events=f"{noun}s{qualifier}")
    window = format_duration(feature.window_ms)
    length, unit = window[:-1], _UNITS[window[-1]]
    return f"{words} in the last {unit if length == '1' else f'{length} {unit}s'}"


def _words(name: str) -> str:
    return name.removesuffix("_id").replace("_", " ")


def _either(values: list[Scalar]) -> str:
    texts = [str(value).lower() if isinstance(value, bool) else str(value).replace("_", " ") for value in values]
    return f"{', '.join(texts[:-1])} or {texts[-1]}" if len(texts) > 1 else texts[0]
