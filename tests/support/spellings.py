"""Turns a sound application into one that means the same, or into one that is broken.

Both take a seeded `random.Random` and a bundle's `profile`, and give plain attributes that any host can send.
"""

from typing import NamedTuple

_BLANKS = [None, "", "  ", "null"]
_FLAGS = {True: [True, "true", "TRUE", "Y", " yes ", 1, "1"], False: [False, "false", "False", "n", "NO", 0, "0"]}


class Broken(NamedTuple):
    attributes: dict
    field: str
    fault: str


def respell(random, attributes, profile):
    """The same application, with its names and values spelt otherwise and in another order."""
    respelt = {}
    for name, value in random.sample(list(attributes.items()), len(attributes)):
        if (field := profile.fields.get(name)) is not None:
            value = random.choice(_spellings(value, field.kind))
        respelt[random.choice(_text_spellings(name))] = value
    return respelt


def breakages(attributes, profile, names):
    """Every way to break one of the named fields that the profile is meant to catch."""
    return [
        Broken(broken, name, fault)
        for name in names
        for fault, broken in faults(attributes, name, profile.fields[name]).items()
    ]


def break_one(random, attributes, profile, names):
    """The application with one of the named fields broken."""
    return random.choice(breakages(attributes, profile, names))


def model_fields(bundle):
    return [item.name for item in bundle.credit.inputs if item.source == "field"]


def faults(attributes, name, field):
    """The application with this field broken, by the name of each fault."""
    values = {}
    if field.kind == "number":
        values |= {"thousands separator": "1,200", "unit": "12 EUR", "flag for a number": True}
        values |= {"far too low": -abs(field.min) * 2 - 999} if field.min is not None else {}
        values |= {"far too high": abs(field.max) * 2 + 999} if field.max is not None else {}
    if field.kind == "flag":
        values |= {"word for a flag": "maybe", "number for a flag": 2}
    if field.values is not None:
        values["new value"] = "never seen"
    if field.required:
        values |= {"null": None, "blank": " "}
    broken = {fault: attributes | {name: value} for fault, value in values.items()}
    if field.required:
        broken["absent"] = {other: value for other, value in attributes.items() if other != name}
    if (value := attributes.get(name)) is not None:
        other = "another" if field.kind == "text" else not value if field.kind == "flag" else value + 1
        broken["two spellings"] = attributes | {f" {name.upper()}": other}
    return broken


def _spellings(value, kind):
    if value is None:
        return _BLANKS
    if kind == "flag":
        return _FLAGS[value]
    if kind == "number":
        whole = [int(value), str(int(value))] if value == int(value) and abs(value) < 2**53 else []
        return [value, repr(value), f" {value!r} ", *whole]
    return [*_text_spellings(value), *([int(value)] if value.isdigit() and value == str(int(value))[:15] else [])]


def _text_spellings(text):
    return [text, text.upper(), text.lower(), text.title(), f" {text}  "]
