"""Finds features that cannot mean what their author meant, given what a history holds."""

import difflib
from collections.abc import Callable, Iterable
from functools import cache, partial

from lendstream.config.features import APPLICANT, NUMERIC_AGGREGATES, FeatureSet, Velocity, velocities
from lendstream.errors import UserError
from lendstream.events.topics import APPLICATIONS
from lendstream.events.values import Scalar, comparable
from lendstream.features.fields import ID_FIELDS, OWN_FIELDS
from lendstream.features.offline.field_values import field_columns, field_kinds, scan_fields
from lendstream.features.program import matching_values, quantity
from lendstream.history.columns import Kind
from lendstream.history.reader import History

_NOUNS: dict[Kind, str] = {"number": "numbers", "text": "texts", "flag": "booleans"}


def check_fields(history: History, features: FeatureSet) -> None:
    """Refuses a field that no event has, or has in the type needed: the feature would be empty for everyone."""
    kinds_of = cache(partial(field_kinds, history))
    for name, feature in velocities(features).items():
        if problem := _problem(history, feature, kinds_of):
            raise UserError(f"features.{name}: {problem}")


def _problem(history: History, feature: Velocity, kinds_of: Callable[[str, str], set[Kind]]) -> str | None:
    needed = [(feature.on, field) for field in feature.fields]
    if feature.by != APPLICANT:
        needed += [(APPLICATIONS, feature.by), (feature.on, feature.by)]
    for topic, field in needed:
        if not kinds_of(topic, field):
            # An empty topic says nothing about which fields exist.
            if history.scan(topic, ()).head(1).collect().is_empty():
                return None
            known = [*history.attributes(topic), *OWN_FIELDS[topic]]
            return f"no event on {topic} in this history has {field!r}. {_suggest(field, known)}"

    def lacks_numbers(field: str) -> bool:
        is_text = kinds_of(feature.on, field) == {"text"}
        return is_text and all(quantity(text) is None for text in _texts(history, feature.on, field))

    if feature.aggregate in NUMERIC_AGGREGATES and lacks_numbers(feature.field or ""):
        return (
            f"`{feature.aggregate}` needs numbers, but {feature.field!r} holds only texts. "
            "Use distinct, first or last, or import the field as a number."
        )
    for field in filter(lacks_numbers, feature.comparisons):
        return f"`where` compares {field!r} with a number, but it holds only texts. Name its values instead."
    for field, choices in feature.choices.items():
        kinds, wanted = kinds_of(feature.on, field), set(map(_kind, matching_values(field, choices)))
        if not wanted:
            return f"`where` can never match: {choices[0]!r} stands for no value. Name a value that {field!r} has."
        if kinds.isdisjoint(wanted):
            texts = _texts(history, feature.on, field) if "text" in kinds and field not in ID_FIELDS else ()
            if wanted.isdisjoint(_kind(meaning) for meaning in map(comparable, texts) if meaning is not None):
                holds = " and ".join(_NOUNS[kind] for kind in sorted(kinds))
                return (
                    f"`where` can never match: {field!r} holds {holds}, found {choices[0]!r}. Write the value that way."
                )
    return None


def _texts(history: History, topic: str, field: str) -> Iterable[str]:
    events = scan_fields(history, topic, [field])
    texts = field_columns(topic, field, events.collect_schema())["text"]
    return events.select(texts.drop_nulls().unique()).collect().to_series()


def _kind(value: Scalar) -> Kind:
    return "text" if isinstance(value, str) else "flag" if isinstance(value, bool) else "number"


def _suggest(field: str, known: Iterable[str]) -> str:
    names = sorted(known)
    if close := difflib.get_close_matches(field, names, n=1):
        return f"Did you mean {close[0]!r}?"
    return f"Use one of its fields ({', '.join(names[:20])}{', ...' * (len(names) > 20)}), or change `on`."
