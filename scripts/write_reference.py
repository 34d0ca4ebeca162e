"""Writes docs/reference.md from the pydantic schemas. Run it after adding or changing a key."""

import json
from collections.abc import Iterator
from datetime import time
from pathlib import Path
from types import NoneType, UnionType
from typing import Annotated, Any, Literal, Union, get_args, get_origin

from pydantic import BaseModel
from pydantic.fields import FieldInfo
from pydantic_core import to_jsonable_python

from lendstream.config import Config
from lendstream.config.kafka import KafkaSettings
from lendstream.history.mapping.field_sources import Attribute, Source, TimeSource
from lendstream.history.mapping.schema import Events, Mapping, Spelling

PAGE = Path(__file__).parents[1] / "docs/reference.md"
Schema = type[BaseModel]

# Values that many keys take. Each is described once.
VALUES: dict[Schema, str] = {Source: "source", TimeSource: "time source", Attribute: "attribute"}
TYPE_NAMES = {bool: "boolean", int: "integer", float: "number", time: "time of day", Path: "file", **VALUES}
BOUNDS = {"ge": "from", "gt": "over", "le": "to"}

HEAD = """# Reference

This page lists every key of the [config file](#the-config-file) and the [mapping file](#the-mapping-file), and the
[Kafka settings](#kafka-settings). `python scripts/write_reference.py` writes it from the schemas, so edit those
instead. For commands, run `lendstream COMMAND --help`; for events, `lendstream schema`.

Both files are TOML, and an unknown key is an error. A duration is a whole number and `s`, `m`, `h` or `d`,
as in `"7d"`."""
CONFIG = """## The config file

Every section is optional. `[features]`, `[labels]`, `[credit]` and `[dropoff]` take effect in training. `[policy]` and
`[engine]` are part of the [deployment](operations.md#change-the-policy), and `[fields]` is read by both."""
MAPPING = """## The mapping file

[Bringing your data](data.md) shows mappings at work. These keys go at the top of the file. Those from `encoding` to
`clock_change` may also be set in one table."""
SHARED = """### Keys that all sections of events share

These go in any section from `[[activity]]` to `[[interventions]]`, written here as `SECTION`."""
SOURCES = """### Sources and attributes

A **source** is a column's name, a list of names, or a table with these keys. A **time source** also takes the three
keys of the second table; its two columns are a date and a time of day."""
KAFKA = """## Kafka settings

Every command, and `KafkaSettings` in Python, reads these environment variables. `--broker` and `--prefix` override the
first two. Secrets have no option, which keeps them out of the process list, and no log or message shows them."""


def alternatives(annotation: Any) -> list[Any]:
    """The types that a value may have, apart from None."""
    origin, arguments = get_origin(annotation), get_args(annotation)
    if origin is Annotated:
        return alternatives(arguments[0])
    if origin in (Union, UnionType):
        return [each for argument in arguments for each in alternatives(argument)]
    return [] if annotation is NoneType else [annotation]


def type_name(annotation: Any) -> str:
    names = []
    for each in alternatives(annotation):
        origin, arguments = get_origin(each), get_args(each)
        if origin is Literal:
            names += [f"`{json.dumps(choice)}`" for choice in arguments]
        elif origin in (list, tuple):
            names.append("list")
        elif origin is dict:
            names.append(f"table of {VALUES[arguments[1]]}s" if arguments[1] in VALUES else "table")
        else:
            names.append(TYPE_NAMES.get(each, "date and time" if "Datetime" in each.__name__ else "text"))
    return ", ".join(dict.fromkeys(names))


def is_tag(field: FieldInfo) -> bool:
    """Whether the key has one possible value, which tells its kind of section from the others."""
    return get_origin(field.annotation) is Literal and len(get_args(field.annotation)) == 1


def default_of(field: FieldInfo) -> str:
    if field.is_required() or is_tag(field):
        return "required"
    default = field.get_default(call_default_factory=True)
    if isinstance(default, Source):
        default = default.value
    return "" if default in (None, [], {}) else f"`{json.dumps(to_jsonable_python(default, fallback=str))}`"


def row(key: str, name: str, field: FieldInfo) -> str:
    limits = [
        f"{words} {getattr(limit, bound)}"
        for limit in field.metadata
        for bound, words in BOUNDS.items()
        if hasattr(limit, bound)
    ]
    kind = "duration" if name.endswith("_ms") else " ".join([type_name(field.annotation), *limits])
    return f"| `{key}` | {kind} | {default_of(field)} | {description_of(name, field)} |"


def description_of(name: str, field: FieldInfo) -> str:
    if not field.description:
        raise ValueError(f"the key {name!r} has no description")
    return field.description


def table(rows: list[str]) -> str:
    return "\n".join(["| Key | Type | Default | Meaning |", "|---|---|---|---|", *rows])


def subsections(path: str, field: FieldInfo) -> tuple[str, list[Schema]]:
    """The TOML header of a key that is a section, and the schemas that it may have. A plain key has none."""
    annotation, header = field.annotation, f"[{path}]"
    for each in alternatives(annotation):
        if get_origin(each) is dict:
            annotation, header = get_args(each)[1], f"[{path}.NAME]"
        elif get_origin(each) is list:
            annotation, header = get_args(each)[0], f"[[{path}]]"
    types = (each for each in alternatives(annotation) if isinstance(each, type) and each not in VALUES)
    return header, [each for each in types if issubclass(each, BaseModel)]


def document(schema: Schema, path: str = "", base: Schema = BaseModel) -> Iterator[str]:
    """A table of the schema's plain keys, and then its sections. Keys inherited unchanged from `base` are left out."""
    inherited = {name: field.description for name, field in base.model_fields.items()}
    fields = {
        name: field
        for name, field in sorted(schema.model_fields.items(), key=lambda item: not is_tag(item[1]))
        if name not in inherited or field.description != inherited[name]
    }
    sections = {name: subsections(f"{path}.{name}".lstrip("."), field) for name, field in fields.items()}
    sections = {name: (header, schemas) for name, (header, schemas) in sections.items() if schemas}
    if rows := [row(field.alias or name, name, field) for name, field in fields.items() if name not in sections]:
        yield table(rows)
    for name, (header, schemas) in sections.items():
        yield f"### `{header}`\n\n{description_of(name, fields[name])}"
        if len(schemas) > 1:
            yield "It has the keys of one of these tables."
        for each in schemas:
            # These bases' keys are listed once, elsewhere on the page.
            shared = next((parent for parent in (Events, Spelling) if issubclass(each, parent)), BaseModel)
            yield from document(each, header.strip("[]"), shared)


def reference() -> str:
    variables = [row(f"LENDSTREAM_{name.upper()}", name, field) for name, field in KafkaSettings.model_fields.items()]
    parts = [
        *(HEAD, CONFIG, *document(Config)),
        *(MAPPING, *document(Mapping)),
        *(SHARED, *document(Events, "SECTION")),
        *(SOURCES, *document(Source), *document(TimeSource, base=Source)),
        'An **attribute** is its kind alone, as in `amount = "number"`, or a table with these keys.',
        *document(Attribute),
        *(KAFKA, table(variables)),
    ]
    return "\n\n".join(parts) + "\n"


if __name__ == "__main__":
    PAGE.write_text(reference())
