"""Writes and reads outputs with msgspec, which is several times faster than pydantic.

Every struct here is derived from a model in `events.outputs`, so the schema is stated only there.
"""

import hashlib
from collections.abc import Callable
from datetime import datetime
from functools import cache
from types import NoneType, UnionType
from typing import Annotated, Any, Literal, Union, get_args, get_origin

import msgspec
from pydantic import AwareDatetime, BaseModel
from pydantic.fields import FieldInfo

encode_output: Callable[[Any], bytes] = msgspec.json.Encoder().encode
"""The JSON of an instance of an `output_struct`."""

# A score that no policy decided has neither key. Every other field is always written, even when null.
_LEFT_OUT_WHEN_NULL = ("decision", "rule")
_LIMITS = ("ge", "le", "min_length", "max_length")
_WRITTEN_AS: dict[Any, Any] = {AwareDatetime: str, bytes: str}
_READ_AS: dict[Any, Any] = {AwareDatetime: Annotated[datetime, msgspec.Meta(tz=True)]}


def output_id(*cause: str) -> str:
    """The id of the output with this cause: its topic, its applicant, and what tells it from their others."""
    # As JSON, so that no choice of ids makes two causes read alike.
    return hashlib.blake2b(encode_output(cause), digest_size=16).hexdigest()


@cache
def output_struct(model: type[BaseModel]) -> Any:
    """The keyword-only struct type in which to write the model. Times are RFC 3339 text, and bytes are Base64 text.

    Every field must be given, except a score's `decision` and `rule`. Values are not validated, and a nested
    object may be a struct, a dataclass or a dictionary.
    """
    fields: list[Any] = []
    for name, field in model.model_fields.items():
        kind = _translate(field.annotation, _WRITTEN_AS, output_struct)
        fields.append((name, kind, None) if name in _LEFT_OUT_WHEN_NULL and not field.is_required() else (name, kind))
    return msgspec.defstruct(model.__name__, fields, kw_only=True, omit_defaults=True, gc=False)


@cache
def output_decoder(model: type[BaseModel]) -> Callable[[bytes | None], Any]:
    """The function that reads a message into a struct with the model's fields, or raises ValueError.

    Times are datetimes. A field that an earlier release did not write takes the model's default.
    """
    parse = msgspec.json.Decoder(_reading_struct(model)).decode

    def decode(message: bytes | None) -> Any:
        try:
            return parse(message or b"")
        except RecursionError:
            raise ValueError("JSON is nested too deeply") from None

    return decode


def plain_type(annotation: Any) -> type:
    """The Python type of a model's field, without its limits, its choices or None."""
    origin, arguments = get_origin(annotation), get_args(annotation)
    if origin is Literal:
        return type(arguments[0])
    if origin in (Annotated, Union, UnionType):
        return plain_type(next(each for each in arguments if each is not NoneType))
    return datetime if annotation is AwareDatetime else origin or annotation


@cache
def _reading_struct(model: type[BaseModel]) -> Any:
    fields: list[Any] = []
    for name, field in model.model_fields.items():
        kind = _limited(_translate(field.annotation, _READ_AS, _reading_struct), field)
        fields.append((name, kind) if field.is_required() else (name, kind, field.default))
    return msgspec.defstruct(model.__name__, fields, kw_only=True, gc=False)


def _translate(annotation: Any, replacements: dict[Any, Any], struct_of: Callable[[type[BaseModel]], Any]) -> Any:
    """A pydantic annotation as a msgspec one."""
    origin, arguments = get_origin(annotation), get_args(annotation)
    if origin is None:
        return struct_of(annotation) if issubclass(annotation, BaseModel) else replacements.get(annotation, annotation)
    if origin is Literal:
        return annotation
    if origin is Annotated:
        return _limited(_translate(arguments[0], replacements, struct_of), FieldInfo.from_annotation(annotation))
    generic: Any = Union if origin is UnionType else origin
    return generic[tuple(_translate(each, replacements, struct_of) for each in arguments)]


def _limited(kind: Any, field: FieldInfo) -> Any:
    limits = {
        name: limit for each in field.metadata for name in _LIMITS if (limit := getattr(each, name, None)) is not None
    }
    return Annotated[kind, msgspec.Meta(**limits)] if limits else kind
