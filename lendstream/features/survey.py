"""What a history offers to build features from: its time scale, its fields, its identifiers and their placeholders."""

import re
from collections.abc import Callable
from dataclasses import dataclass

import polars as pl

from lendstream.config.features import APPLICANT, MAX_NAME_LENGTH, FeatureSet, velocities
from lendstream.events.topics import APPLICATIONS
from lendstream.events.values import Codes, Scalar, comparable
from lendstream.features.fields import LABELS, MAX_TEXT_LENGTH, OWN_FIELDS
from lendstream.features.offline.field_values import (
    entity_keys,
    scan_fields,
    sent_values,
)
from lendstream.history.labels import standing_applications
from lendstream.history.reader import History
from lendstream.history.typed_columns import read_column
from lendstream.times import DAY_MS, parse_duration

WINDOWS = ("1m", "10m", "1h", "6h", "1d", "3d", "7d", "14d", "30d", "60d", "90d", "180d", "365d", "730d")
_SAMPLED_APPLICANTS = 10_000
_MOST_CATEGORIES = 300
_IDENTIFIER = re.compile(r"(^|[\W_])(id|ip|iban|imei|hash)$|[a-z]Id$|(?i:device|phone|e-?mail|account|address|card)")
# An identifier's value is implausibly shared by this share of all people, within these bounds. Fraud rings and public
# computers stay below the lower one, or in a large history below the upper.
_PLACEHOLDER_SHARE, _PLACEHOLDER_HOLDERS = 0.01, (30, 200)
# A value that so few people share is still personal: they may be one household.
_HOUSEHOLD = 4
_PERSONAL_SHARE, _FEWEST_PERSONAL_VALUES = 0.8, 20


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
    """Profiles a sample of a topic's events: those that an application of the same applicant can see."""
    asked = standing_applications(history, ()).group_by(APPLICANT).agg(asked=pl.col("time").max())
    latest = asked.sort(APPLICANT).collect()
    sample = latest.gather_every(len(latest) // _SAMPLED_APPLICANTS + 1).lazy()
    names = [LABELS[topic]] if topic in LABELS else []
    names += _attribute_names(history, topic, exclude)
    seen = scan_fields(history, topic, names).join(sample, on=APPLICANT).filter(pl.col("time") < pl.col("asked"))
    if topic == APPLICATIONS:
        # An applicant's windows hold only first versions.
        seen = seen.filter(revision=1)
    events = seen.drop(APPLICANT, "event_id", "application_id").collect()
    labels = read_column(sent_values(events, topic, LABELS[topic])).values if topic in LABELS else None
    profiles = [
        profile for name in names if not exclude(name) and (profile := _profile(events, topic, name, labels, exclude))
    ]
    profiles.sort(key=lambda profile: (-profile.events, profile.name))
    return TopicProfile(len(events), profiles, _windows(events["asked"] - events["time"]))


def shared_identifiers(history: History, exclude: Callable[[str], bool]) -> list[str]:
    """Attributes of applications that name a thing which is nearly always one person's, but not always."""
    kinds = history.common_attributes(APPLICATIONS)
    names = [
        name
        for name in _attribute_names(history, APPLICATIONS, exclude)
        if kinds[name] != {"flag"} and is_identifier(name)
    ]
    applications = standing_applications(history, names).collect()
    found = []
    for name in names:
        holders = _holders(applications, entity_keys(sent_values(applications, APPLICATIONS, name)))
        counts = holders.join(_placeholders(holders), on="value", how="anti")["count"]
        private = int((counts == 1).sum()) / max(int(counts.sum()), 1)
        if private >= 0.5 and (private < 1 or len(counts) >= _FEWEST_PERSONAL_VALUES):
            found.append((-len(counts), name))
    return [name for _, name in sorted(found)]


def learnt_placeholders(history: History, features: FeatureSet) -> Codes:
    """The values that implausibly many people share, in the personal identifiers that features are `by`."""
    topics: dict[str, set[str]] = {}
    for feature in velocities(features).values():
        if feature.by != APPLICANT:
            topics.setdefault(feature.by, {APPLICATIONS}).add(feature.on)
    codes: Codes = {}
    for name, read_on in topics.items():
        values = _placeholder_values(history, name)
        for topic in sorted(read_on) if values else ():
            codes.setdefault(topic, {})[name] = list(values)
    return codes


def _placeholder_values(history: History, name: str) -> list[Scalar]:
    applications = history.scan(APPLICATIONS, [name]).collect()
    sent = sent_values(applications, APPLICATIONS, name)
    keys = entity_keys(sent)
    is_placeholder = keys.is_in(_placeholders(_holders(applications, keys))["value"].implode())
    spellings = [value for column in sent for value in _distinct_values(column.filter(is_placeholder))]
    # A code matches in any spelling, so one of each will do.
    return sorted({comparable(value): value for value in reversed(spellings)}.values(), key=str)


def _holders(applications: pl.DataFrame, keys: pl.Series) -> pl.DataFrame:
    """Each `value` of an identifier with the `count` of people who gave it, commonest first."""
    return _commonest_first(applications.select(APPLICANT, value=keys).unique()["value"])


def _placeholders(holders: pl.DataFrame) -> pl.DataFrame:
    """The rows of `holders` that are placeholders. A field that is shared by design, such as a retailer, has none."""
    counts = holders["count"]
    fewest, most = _PLACEHOLDER_HOLDERS
    is_suspect = counts >= min(max(_PLACEHOLDER_SHARE * int(counts.sum()), fewest), most)
    personal = counts.filter(counts <= _HOUSEHOLD)
    # E-mail domains also have many values of one person each, but most people use one of a few large ones. Only the
    # commonest value is not held against a field, since a single placeholder may stand in for most people.
    is_personal = (
        len(personal) >= _FEWEST_PERSONAL_VALUES
        and personal.sum() >= _PERSONAL_SHARE * int(counts.filter(~is_suspect).sum())
        and personal.sum() >= counts.filter(is_suspect)[1:].sum()
    )
    return holders.filter(is_suspect & is_personal)


def is_identifier(name: str) -> bool:
    return bool(_IDENTIFIER.search(name))


def _attribute_names(history: History, topic: str, exclude: Callable[[str], bool]) -> list[str]:
    return [
        name
        for name in history.common_attributes(topic)
        if name not in OWN_FIELDS[topic] and 0 < len(name) <= MAX_NAME_LENGTH and not exclude(name)
    ]


def _profile(
    events: pl.DataFrame, topic: str, name: str, labels: pl.Series | None, exclude: Callable[[str], bool]
) -> FieldProfile | None:
    is_label = name == LABELS.get(topic)
    column = labels if is_label and labels is not None else read_column(sent_values(events, topic, name)).values
    values = column.drop_nulls()
    distinct = values.n_unique()
    if distinct == 0 or (distinct == 1 and len(values) == len(events) and not is_label):
        return None
    categories = _commonest(values, exclude) if distinct <= _MOST_CATEGORIES or is_label else []
    carriers = [] if labels is None else _commonest(labels.filter(column.is_not_null()), exclude)
    numeric = values.dtype != pl.String and not (name.lower().endswith("_id") or name.lower() == "id")
    return FieldProfile(name, numeric, len(values), distinct, categories, [str(label) for label, _ in carriers])


def _commonest(values: pl.Series, exclude: Callable[[str], bool]) -> list[tuple[Scalar, int]]:
    """The commonest values with their counts. `exclude` applies to them too, for actions like `enter_spouse_name`."""
    return [
        (_plain(value), count)
        for value, count in _commonest_first(values).head(_MOST_CATEGORIES).iter_rows()
        if not (isinstance(value, str) and (len(value) > MAX_TEXT_LENGTH or exclude(value)))
    ]


def _commonest_first(values: pl.Series) -> pl.DataFrame:
    """Each distinct `value` with its `count`."""
    return values.drop_nulls().rename("value").value_counts().sort("count", "value", descending=[True, False])


def _distinct_values(values: pl.Series) -> list[Scalar]:
    return [_plain(value) for value in _commonest_first(values)["value"]]


def _plain(value: Scalar) -> Scalar:
    """A history holds whole numbers as floats."""
    return int(value) if isinstance(value, float) and value.is_integer() and abs(value) < 2**53 else value


def _windows(ages_ms: pl.Series) -> list[str]:
    young_ms, old_ms = (float(ages_ms.quantile(share) or DAY_MS) for share in (0.01, 0.95))
    last = next((at for at, window in enumerate(WINDOWS) if parse_duration(window) >= old_ms), len(WINDOWS) - 1)
    first = next((at for at, window in enumerate(WINDOWS) if parse_duration(window) >= young_ms), last)
    return list(WINDOWS[max(min(first, last - 2), 0) : max(last, 2) + 1])
