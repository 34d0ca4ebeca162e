"""What a history offers to build features from: its time scale, its fields and its shared identifiers."""

import re
from collections.abc import Callable
from dataclasses import dataclass

import polars as pl

from lendstream.config.features import APPLICANT, MAX_NAME_LENGTH
from lendstream.events.topics import APPLICATIONS
from lendstream.events.values import Scalar
from lendstream.features.fields import LABELS, MAX_TEXT_LENGTH, OWN_FIELDS
from lendstream.features.offline.entity_events import field_columns
from lendstream.history.reader import History
from lendstream.times import DAY_MS, parse_duration

WINDOWS = ("1m", "10m", "1h", "6h", "1d", "3d", "7d", "14d", "30d", "60d", "90d", "180d", "365d", "730d")
_SAMPLED_APPLICANTS = 10_000
_MOST_CATEGORIES = 300
_IDENTIFIER = re.compile(r"(^|[\W_])(id|ip|iban|imei|hash)$|[a-z]Id$|(?i:device|phone|e-?mail|account|address|card)")


@dataclass(frozen=True)
class FieldProfile:
    name: str
    # Whether most of its values are numbers or booleans, and can be added up.
    numeric: bool
    events: int
    distinct: int
    # Its values with their number of events, commonest first; empty if it has too many to be a category.
    categories: list[tuple[Scalar, int]]
    # The actions or outcomes that carry it, commonest first.
    carriers: list[str]


@dataclass(frozen=True)
class TopicProfile:
    # Events that precede an application of their applicant, in the sample.
    events: int
    # Commonest first, with the action or outcome among them. Fields that never vary are left out.
    fields: list[FieldProfile]
    # From the first that is often not empty, to the first that holds nearly everything.
    windows: list[str]


def survey_topic(history: History, topic: str, exclude: Callable[[str], bool]) -> TopicProfile:
    """Looks only at events that some application of the same applicant can see."""
    latest = history.scan(APPLICATIONS).group_by(APPLICANT).agg(asked=pl.col("time").max()).sort(APPLICANT).collect()
    sample = latest.gather_every(len(latest) // _SAMPLED_APPLICANTS + 1).lazy()
    names = [LABELS[topic]] if topic in LABELS else []
    names += _attribute_names(history, topic, exclude)
    seen = history.scan(topic).join(sample, on=APPLICANT).filter(pl.col("time") < pl.col("asked"))
    events = seen.drop(APPLICANT, "event_id", "application_id").collect()
    profiles = [profile for name in names if (profile := _profile(events, topic, name, exclude)) and not exclude(name)]
    profiles.sort(key=lambda profile: (-profile.events, profile.name))
    return TopicProfile(len(events), profiles, _windows(events["asked"] - events["time"]))


def shared_identifiers(history: History, exclude: Callable[[str], bool]) -> list[str]:
    """Attributes of applications that name a thing which is nearly always one person's, but not always."""
    applications = history.scan(APPLICATIONS).collect()
    found = []
    for name in _attribute_names(history, APPLICATIONS, exclude):
        kinds = history.attributes(APPLICATIONS)[name]
        if kinds == {"flag"} or not is_identifier(name):
            continue
        values = field_columns(APPLICATIONS, name, applications.schema)["text" if "text" in kinds else "number"]
        holders = applications.select(APPLICANT, value=values).drop_nulls().unique().group_by("value").len()["len"]
        private = int((holders == 1).sum()) / int(holders.sum())
        if private >= 0.5 and (private < 1 or len(holders) >= 20):
            found.append((-len(holders), name))
    return [name for _, name in sorted(found)]


def is_identifier(name: str) -> bool:
    return bool(_IDENTIFIER.search(name))


def _attribute_names(history: History, topic: str, exclude: Callable[[str], bool]) -> list[str]:
    return [
        name
        for name in history.attributes(topic)
        if name not in OWN_FIELDS[topic] and 0 < len(name) <= MAX_NAME_LENGTH and not exclude(name)
    ]


def _profile(events: pl.DataFrame, topic: str, name: str, exclude: Callable[[str], bool]) -> FieldProfile | None:
    by_kind = [events.select(value=column)["value"] for column in field_columns(topic, name, events.schema).values()]
    column = max(by_kind, key=pl.Series.count)
    values = column.drop_nulls()
    distinct = values.n_unique()
    if distinct == 0 or (distinct == 1 and len(values) == len(events) and name != LABELS.get(topic)):
        return None
    categories = []
    if distinct <= _MOST_CATEGORIES or name == LABELS.get(topic):
        categories = _commonest(values, exclude)
    labels = events[LABELS[topic]].filter(column.is_not_null()) if topic in LABELS else pl.Series(dtype=pl.String)
    numeric = values.dtype != pl.String and not (name.lower().endswith("_id") or name.lower() == "id")
    return FieldProfile(
        name, numeric, len(values), distinct, categories, [str(label) for label, _ in _commonest(labels, exclude)]
    )


def _commonest(values: pl.Series, exclude: Callable[[str], bool]) -> list[tuple[Scalar, int]]:
    """An action such as `enter_spouse_name` gives away as much as the attribute would, so values are excluded too."""
    counts = values.rename("value").value_counts().sort("count", "value", descending=[True, False])
    return [
        (int(value) if isinstance(value, float) and value.is_integer() and abs(value) < 2**53 else value, count)
        for value, count in counts.head(_MOST_CATEGORIES).iter_rows()
        if not (isinstance(value, str) and (len(value) > MAX_TEXT_LENGTH or exclude(value)))
    ]


def _windows(ages_ms: pl.Series) -> list[str]:
    young_ms, old_ms = (float(ages_ms.quantile(share) or DAY_MS) for share in (0.01, 0.95))
    last = next((at for at, window in enumerate(WINDOWS) if parse_duration(window) >= old_ms), len(WINDOWS) - 1)
    first = next((at for at, window in enumerate(WINDOWS) if parse_duration(window) >= young_ms), last)
    return list(WINDOWS[max(min(first, last - 2), 0) : max(last, 2) + 1])
