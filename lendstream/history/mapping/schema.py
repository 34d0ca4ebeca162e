"""The mapping file: which files to read, and which events their rows stand for."""

import codecs
import zoneinfo
from collections.abc import Iterator
from typing import Annotated, ClassVar, Literal, Self, get_args

from pydantic import AfterValidator, AwareDatetime, Field, field_validator, model_validator

from lendstream.config.section import Section
from lendstream.events import topics
from lendstream.events.inputs import MAX_ATTRIBUTES, OutcomeName
from lendstream.events.values import fold
from lendstream.history.mapping.field_sources import Attribute, Journey, Source, Texts, TimeSource, Wide
from lendstream.times import Duration

Format = Literal["csv", "xlsx", "parquet", "jsonl", "xes"]
DateOrder = Literal["dmy", "mdy", "ymd"]


class Spelling(Section):
    """How values are written. Set at the top for every table, or in a table for that one."""

    encoding: str = "utf-8"
    separator: str | None = Field(None, pattern=r"^[\t -!#-~]$")
    decimal: Literal[".", ","] | None = None
    strip: Texts = Field(default_factory=list)
    missing: Texts = Field(default_factory=list)
    date_order: DateOrder | None = None
    time_zone: str | None = None
    clock_change: Literal["earlier", "later"] | None = None

    @field_validator("encoding")
    @classmethod
    def _check_encoding(cls, name: str) -> str:
        try:
            "a".encode(name)
        except LookupError:
            raise ValueError(f'expected an encoding such as "cp1252" or "utf-16", found {name!r}') from None
        return codecs.lookup(name).name

    @field_validator("time_zone")
    @classmethod
    def _check_zone(cls, name: str | None) -> str | None:
        if name is not None and name not in zoneinfo.available_timezones():
            raise ValueError(f'expected an IANA name such as "Europe/Prague" or "UTC", found {name!r}')
        return name


def _refuse_blanks(texts: list[str]) -> list[str]:
    if not all(map(str.strip, texts)):
        raise ValueError("expected the words that such a row starts with, found blank text")
    return texts


class Join(Section):
    """Adds another table's columns to each row. `on` is this table's key, and `to` the other's if it differs."""

    on: Texts = Field(min_length=1)
    to: Texts = Field(default_factory=list)

    @model_validator(mode="before")
    @classmethod
    def _from_name(cls, value: object) -> object:
        return value if isinstance(value, dict | Join) else {"on": value}

    @model_validator(mode="after")
    def _check_widths(self) -> Self:
        if self.to and len(self.to) != len(self.on):
            raise ValueError("expected as many columns in `to` as in `on`")
        return self


class TableSettings(Spelling):
    """Where a table's rows are. A `header_row` of 0 means that there is no header."""

    file: Texts = Field(min_length=1)
    format: Format | None = None
    member: str | None = None
    sheet: str | None = None
    header_row: int | None = Field(None, ge=0, le=1000)
    skip: Annotated[Texts, AfterValidator(_refuse_blanks)] = Field(default_factory=list)
    join: dict[str, Join] = Field(default_factory=dict)
    derive: dict[str, str] = Field(default_factory=dict)


class Rows(Section):
    """Some rows of a table, and the people they are about."""

    table: str
    where: dict[str, Texts] = Field(default_factory=dict)
    unless: dict[str, Texts] = Field(default_factory=dict)
    applicant_id: Source | None = None

    def sources(self) -> dict[str, Source]:
        """The fields that are read as text."""
        return {name: value for name, value in self if type(value) is Source}

    def columns(self) -> list[str]:
        return [*self.where, *self.unless, *(name for source in self.sources().values() for name in source.column)]

    def number_columns(self) -> list[str]:
        return []


class Visitors(Rows):
    applicant_id: Source
    visitor_id: Source


class Events(Rows):
    topic: ClassVar[str]
    # The fields that take only certain values.
    choices: ClassVar[dict[str, tuple[str, ...]]] = {}

    event_id: Source | None = None
    application_id: Source | None = None
    time: TimeSource | None = None
    order: str | None = None
    attributes: dict[str, Attribute] = Field(default_factory=dict, max_length=MAX_ATTRIBUTES)
    wide: Wide | None = None

    def attribute_columns(self, name: str) -> list[str]:
        return self.attributes[name].column or [name]

    def columns(self) -> list[str]:
        attributes = (column for name in self.attributes for column in self.attribute_columns(name))
        return [*super().columns(), *(self.time.column if self.time else ()), *attributes, *self.number_columns()]

    def number_columns(self) -> list[str]:
        numbers = [name for name, attribute in self.attributes.items() if attribute.kind == "number"]
        others = (self.order, self.time.plus if self.time else None)
        return [
            *(column for name in numbers for column in self.attribute_columns(name)),
            *(column for column in others if isinstance(column, str)),
        ]

    @model_validator(mode="after")
    def _check_fields(self) -> Self:
        if not self.sources().keys() & {"applicant_id", "application_id", "visitor_id"}:
            raise ValueError("expected applicant_id or application_id, to say whose events these are")
        if self.order and self.event_id:
            raise ValueError("`order` goes into derived ids. Remove it, or remove `event_id`")
        if len(set(map(fold, self.attributes))) < len(self.attributes):
            raise ValueError("two attributes differ only in letter case or padding, which makes them one. Rename one")
        widths = {1, len(self.wide.offsets)} if self.wide else {1}
        for name in self.attributes:
            if len(self.attribute_columns(name)) not in widths:
                raise ValueError(f"attribute {name!r}: expected one column, or one for each of `wide.offsets`")
        for name, source in self.sources().items():
            translations = list((source.values or {}).values())
            if name != "outcome" and any(len(texts) != 1 for texts in translations):
                raise ValueError(f"{name}: expected one text for each of `values`")
            given = {source.value, *(text for texts in translations for text in texts)} - {None}
            if name in self.choices and (wrong := given - set(self.choices[name])):
                raise ValueError(f"{name}: expected one of {', '.join(self.choices[name])}; found {wrong.pop()!r}")
        return self


class Activity(Events):
    topic = topics.ACTIVITY
    time: TimeSource
    action: Source
    visitor_id: Source | None = None
    journey: Journey | None = None
    cut_ms: Duration | None = Field(None, alias="cut")

    def sources(self) -> dict[str, Source]:
        session = self.journey and self.journey.session
        return super().sources() | ({"session": session} if session else {})


class Applications(Events):
    topic = topics.APPLICATIONS
    application_id: Source
    time: TimeSource
    visitor_id: Source | None = None
    session: Source | None = None
    once: bool = False


class Outcomes(Events):
    topic = topics.OUTCOMES
    choices: ClassVar = {"outcome": get_args(OutcomeName)}
    application_id: Source
    outcome: Source
    period: Source | None = None
    once: bool = False


class Applicants(Events):
    topic = topics.APPLICANTS
    applicant_id: Source
    time: TimeSource
    time_zone: Source | None = None
    erase: Source | None = None
    consent: dict[str, Source] = Field(default_factory=dict)

    def sources(self) -> dict[str, Source]:
        return super().sources() | {f"consent:{channel}": source for channel, source in self.consent.items()}


class Interventions(Events):
    topic = topics.INTERVENTIONS
    choices: ClassVar = {
        "status": ("send", "holdout", "suppressed"),
        "trigger": ("dropoff_risk", "stalled", "undrawn"),
    }
    application_id: Source
    time: TimeSource
    status: Source
    channel: Source = Source(value="unknown")
    rule: Source = Source(value="imported")
    trigger: Source = Source(value="stalled")


class Mapping(Spelling):
    complete_until: AwareDatetime | None = None
    whole_from_start: bool = False
    tables: dict[str, TableSettings]
    visitors: list[Visitors] = Field(default_factory=list)
    activity: list[Activity] = Field(default_factory=list)
    applications: list[Applications] = Field(default_factory=list)
    outcomes: list[Outcomes] = Field(default_factory=list)
    applicants: list[Applicants] = Field(default_factory=list)
    interventions: list[Interventions] = Field(default_factory=list)

    @field_validator("visitors", *topics.INPUT_TOPICS, topics.INTERVENTIONS, mode="before")
    @classmethod
    def _from_one(cls, value: object) -> object:
        return [value] if isinstance(value, dict) else value

    def events(self) -> Iterator[Events]:
        for topic in (*topics.INPUT_TOPICS, topics.INTERVENTIONS):
            yield from getattr(self, topic)

    def readers_of(self, table: str) -> list[Rows]:
        return [rows for rows in (*self.visitors, *self.events()) if rows.table == table]

    def settings_of(self, table: str) -> TableSettings:
        own = self.tables[table]
        return own.model_copy(
            update={name: getattr(self, name) for name in Spelling.model_fields.keys() - own.model_fields_set}
        )

    @model_validator(mode="after")
    def _check_sections(self) -> Self:
        if not list(self.events()):
            raise ValueError("expected at least one [[activity]], [[applications]] or [[outcomes]] section")
        for rows in (*self.visitors, *self.events()):
            if rows.table not in self.tables:
                raise ValueError(f"there is no [tables.{rows.table}]; the tables are {', '.join(self.tables)}")
        joined = {other: table for table, settings in self.tables.items() for other in settings.join}
        for other, table in joined.items():
            if other not in self.tables or self.tables[other].join:
                raise ValueError(f"tables.{table}.join: expected another table that joins none itself, found {other!r}")
        if unused := [table for table in self.tables if not self.readers_of(table) and table not in joined]:
            raise ValueError(f"no section reads [tables.{unused[0]}]. Add one, or remove the table")
        kinds: dict[tuple[str, str], str] = {}
        for events in self.events():
            for name, attribute in events.attributes.items():
                if (kind := kinds.setdefault((events.topic, fold(name)), attribute.kind)) != attribute.kind:
                    raise ValueError(f"{events.topic}: attribute {name!r} is both {kind} and {attribute.kind}")
        return self
