"""Velocity features the slow, obvious way, in exact arithmetic. Shares no code with the product.

Events are dicts with the contract's fields and `time` in epoch milliseconds; features are as in the config file.
"""

import math
import statistics
from fractions import Fraction

_OWN_FIELDS = {"activity": ["action"], "applications": [], "outcomes": ["outcome", "period"]}
_UNIT_MS = {"s": 1000, "m": 60_000, "h": 3_600_000, "d": 86_400_000}


def _read(topic, event, field):
    if field in ["applicant_id", "application_id", *_OWN_FIELDS[topic]]:
        return event.get(field)
    return (event.get("attributes") or {}).get(field)


def _typed(value):
    """To Python, True equals 1; to a feature it does not."""
    return isinstance(value, bool), value


def _rounded(exact):
    try:
        return float(exact)
    except OverflowError:
        return None


def _matches(topic, event, where):
    return all(
        _typed(_read(topic, event, field)) in map(_typed, wanted if isinstance(wanted, list) else [wanted])
        for field, wanted in where.items()
    )


def _velocity(definition, events, application):
    topic, by, aggregate = (
        definition.get("on", "activity"),
        definition.get("by", "applicant_id"),
        definition["aggregate"],
    )
    entity, now = _read("applications", application, by), application["time"]
    if entity is None:
        return None
    start = now - int(definition["window"][:-1]) * _UNIT_MS[definition["window"][-1]]
    window = [
        event
        for event in events.get(topic, [])
        if start <= event["time"] < now and _matches(topic, event, {by: entity})
        if _matches(topic, event, definition.get("where", {}))
    ]
    window.sort(key=lambda event: (event["time"], event["event_id"]))
    if aggregate == "count":
        return len(window)
    if aggregate in ("since_first", "since_last"):
        return (now - window[0 if aggregate == "since_first" else -1]["time"]) / 1000 if window else None

    values = [value for event in window if (value := _read(topic, event, definition["field"])) is not None]
    if aggregate == "distinct":
        return len(set(map(_typed, values)))
    if aggregate in ("first", "last"):
        return values[0 if aggregate == "first" else -1] if values else None

    numbers = [Fraction(value) for value in values if not isinstance(value, str)]
    if aggregate == "sum":
        return _rounded(sum(numbers))
    if not numbers:
        return None
    reduce = {"mean": statistics.mean, "min": min, "max": max, "median": statistics.median, "std": statistics.pstdev}
    return _rounded(reduce[aggregate](numbers))


def oracle_features(features, events, application):
    """Every feature of one application. `events` maps each topic to its valid events, with no repeats."""
    definitions = {name: each if isinstance(each, dict) else each.model_dump() for name, each in features.items()}

    def value(name):
        if "ratio" not in definitions[name]:
            return _velocity(definitions[name], events, application)
        top, bottom = map(value, definitions[name]["ratio"])
        if any(part is None or isinstance(part, str | bool) for part in (top, bottom)) or bottom == 0:
            return None
        return _rounded(Fraction(top) / Fraction(bottom))

    return {name: value(name) for name in definitions}


def assert_same_features(found, expected):
    """Equal in names, order and type; numbers to their last few bits."""
    assert list(found) == list(expected)
    for name, wanted in expected.items():
        if wanted is None or isinstance(wanted, str | bool):
            assert _typed(found[name]) == _typed(wanted), (name, found[name], wanted)
        else:
            assert type(found[name]) in (int, float), (name, found[name], wanted)
            assert math.isclose(found[name], wanted, rel_tol=1e-14), (name, found[name], wanted)
