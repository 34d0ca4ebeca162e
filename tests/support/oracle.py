"""Velocity features the slow, obvious way, in exact arithmetic. Only the reading of one value is the product's.

Events are dicts with the contract's fields and `time` in epoch milliseconds; features are as in the config file.
The versions of an application are ordered by time, and then by their place in the list.
"""

import math
import operator
import statistics
from fractions import Fraction

from lendstream.events import values as read

_OWN_FIELDS = {"activity": ["action"], "applications": [], "outcomes": ["outcome", "period"]}
_IDS = ["applicant_id", "application_id"]
_COMPARISONS = {"above": operator.gt, "at_least": operator.ge, "below": operator.lt, "at_most": operator.le}
_UNIT_MS = {"s": 1000, "m": 60_000, "h": 3_600_000, "d": 86_400_000}


# Each expression's SQL and kinds. `_formula` says the same in Python.
FORMULAS = {
    "per_event": ("AMOUNT / count", {"amount": "number", "count": "number"}),
    "gap": ("COALESCE(plain, 7) - max", {"plain": "number", "max": "number"}),
    "hour": ("EXTRACT(HOUR FROM time)", {}),
    "on_d1": ("device = 'D1'", {"device": "text"}),
}


def _formula(name, feature, application):
    def number(value):
        return None if (exact := _number(value, [read.as_number])) is None else float(exact)

    amount, device = (_read("applications", application, field) for field in ("amount", "device"))
    if name == "per_event":
        return None if number(amount) is None or not feature("count") else number(amount) / feature("count")
    if name == "gap":
        return (
            None if feature("max") is None else (7 if feature("plain") is None else feature("plain")) - feature("max")
        )
    if name == "hour":
        return application["time"] // _UNIT_MS["h"] % 24
    return None if read.as_category(device) is None else float(read.as_category(device) == "d1")


def _read(topic, event, field):
    if field in [*_IDS, *_OWN_FIELDS[topic]]:
        return event.get(field)
    return read.lookup(event.get("attributes") or {}, field)


def _typed(value):
    """To Python, True equals 1; to a feature it does not."""
    return isinstance(value, bool), value


def _rounded(exact):
    try:
        return float(exact)
    except OverflowError:
        return None


def _compared(field, value):
    return value if field in _IDS else read.comparable(value)


def _number(value, readers):
    for reader in readers:
        try:
            number = reader(value)
        except read.UnreadableError:
            continue
        return None if number is None else Fraction(number)
    return None


def _quantity(value):
    return _number(value, [read.as_number, read.as_flag])


def _duration_ms(text):
    return int(text[:-1]) * _UNIT_MS[text[-1]]


def _slope(days, numbers):
    if len(set(days)) < 2:
        return None
    mean_day = statistics.mean(days)
    distances = [day - mean_day for day in days]
    return _rounded(sum(map(operator.mul, distances, numbers)) / sum(distance**2 for distance in distances))


def _matches(topic, event, where):
    def is_equal(field, choice):
        value = _read(topic, event, field)
        if isinstance(choice, dict):
            number = _quantity(value)
            return number is not None and all(_COMPARISONS[key](number, bound) for key, bound in choice.items())
        return value == choice if field in _IDS else read.matches(value, choice)

    return all(
        any(is_equal(field, choice) for choice in (wanted if isinstance(wanted, list) else [wanted]))
        for field, wanted in where.items()
    )


def _entity(event, by):
    return event[by] if by == "applicant_id" else read.as_identifier(_read("applications", event, by))


def _counted(topic, events, by, application):
    """The entity's events: one version of each application, and nothing of the application itself."""
    named = [event for event in events if _entity(event, by) == _entity(application, by)]
    if topic == "activity":
        return named
    others = [event for event in named if any(event[key] != application[key] for key in _IDS)]
    if topic == "outcomes":
        return others
    firsts = {}
    for event in sorted(others, key=lambda event: event["time"]):
        firsts.setdefault((event["applicant_id"], event["application_id"]), event)
    return list(firsts.values())


def _velocity(definition, events, application):
    topic, by, aggregate = (
        definition.get("on", "activity"),
        definition.get("by", "applicant_id"),
        definition["aggregate"],
    )
    if _entity(application, by) is None:
        return None
    now = application["time"]
    start = now - _duration_ms(definition["window"])
    window = [
        event
        for event in _counted(topic, events.get(topic, []), by, application)
        if start <= event["time"] < now and _matches(topic, event, definition.get("where", {}))
    ]
    window.sort(key=lambda event: (event["time"], event["event_id"]))
    if aggregate == "count":
        return len(window)
    if aggregate in ("since_first", "since_last"):
        return (now - window[0 if aggregate == "since_first" else -1]["time"]) / 1000 if window else None

    field = definition["field"]
    values = [value for event in window if _compared(field, value := _read(topic, event, field)) is not None]
    if aggregate == "distinct":
        return len({_typed(_compared(field, value)) for value in values})
    if aggregate in ("first", "last"):
        return values[0 if aggregate == "first" else -1] if values else None

    window = [event for event in window if _quantity(_read(topic, event, field)) is not None]
    numbers = [_quantity(_read(topic, event, field)) for event in window]
    if aggregate == "decayed_sum":
        weights = [math.exp2((event["time"] - now) / _duration_ms(definition["half_life"])) for event in window]
        return _rounded(sum(map(operator.mul, numbers, map(Fraction, weights))))
    if aggregate == "trend":
        return _slope([Fraction(event["time"], _UNIT_MS["d"]) for event in window], numbers)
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
        if "expression" in definitions[name]:
            return _formula(name, value, application)
        if "ratio" not in definitions[name]:
            return _velocity(definitions[name], events, application)
        top, bottom = (_number(value(part), [read.as_number]) for part in definitions[name]["ratio"])
        return None if top is None or not bottom else _rounded(top / bottom)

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
