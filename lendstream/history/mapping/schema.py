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
# The outcomes that a row can stand for. Only the linker gives the others, so a lender's "submitted" is not mistaken.
STATUSES = tuple(outcome for outcome in get_args(OutcomeName) if outcome not in ("submitted", "identified"))
# The origin of the messages that the gateway takes. No topic can have this name.
GATEWAY = "gateway:segment"


class Spelling(Section):
    """How values are written. Set at the top for every table, or in a table for that one."""

    encoding: str = Field("utf-8", description="The text's encoding, such as `cp1252` or `utf-16`.")
    separator: str | None = Field(
        None,
        pattern=r"^[\t -!#-~]$",
        description="The character between cells, if it is not a comma, semicolon, tab or bar.",
    )
    decimal: Literal[".", ","] | None = Field(
        None, description="The decimal mark, if no number in the table tells whether `1,234` has decimals."
    )
    strip: Texts = Field(
        default_factory=list, description="Signs to remove from numbers, such as `$` and `%`, so that `12%` is 12."
    )
    missing: Texts = Field(
        default_factory=list,
        description="Further words that mean no value, such as `-999`. They also apply to live events.",
    )
    date_order: DateOrder | None = Field(
        None, description="The order of day, month and year, if no date in the column tells."
    )
    time_zone: str | None = Field(None, description="An IANA name or `UTC`, for times and dates that have no zone.")
    clock_change: Literal["earlier", "later"] | None = Field(
        None, description="Which reading to take of a local time that the clocks repeated or skipped."
    )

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

    on: Texts = Field(min_length=1, description='This table\'s key columns. `join.NAME = "id"` is short for this.')
    to: Texts = Field(default_factory=list, description="The other table's key columns, if their names differ.")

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

    file: Texts = Field(
        default_factory=list,
        description="A path, a pattern such as `logs/*.csv.gz`, or a list. Relative to the mapping, or to `--data`.",
    )
    topic: str | None = Field(
        None, pattern=r"^[a-zA-Z0-9._-]{1,249}$", description="The full name of the Kafka topic that `ingest` reads."
    )
    gateway: bool = Field(False, description="In place of a topic, takes what Segment's libraries send to the gateway.")
    format: Format | None = Field(None, description="The file's format, if its name does not tell.")
    member: str | None = Field(None, description="Which file of a zip, if several could be meant.")
    sheet: str | None = Field(None, description="Which sheet of a workbook, if several could be meant.")
    header_row: int | None = Field(
        None,
        ge=0,
        le=1000,
        description="By default, the first of the top 50 rows that names the mapped columns. 0 means no header.",
    )
    skip: Annotated[Texts, AfterValidator(_refuse_blanks)] = Field(
        default_factory=list, description="Leaves out the rows that start with one of these words, such as a total."
    )
    join: dict[str, Join] = Field(
        default_factory=dict, description="Adds the columns of the table with this name to each row."
    )
    derive: dict[str, str] = Field(
        default_factory=dict, description="New columns, each a Polars SQL expression over the cells as text."
    )

    @property
    def origin(self) -> str | None:
        """Where the table's live messages come from, if it has any."""
        return GATEWAY if self.gateway else self.topic

    @model_validator(mode="after")
    def _check_origin(self) -> Self:
        if not self.file and not self.origin:
            raise ValueError("expected a `file`, a `topic`, or both")
        if self.topic and self.gateway:
            raise ValueError("expected `topic` or `gateway`, found both. Make two tables")
        if self.origin and self.join:
            raise ValueError("a live table cannot `join` another. Send the fields with the application instead")
        return self


class Rows(Section):
    """Some rows of a table, and the people they are about."""

    table: str = Field(description="The table whose rows are read.")
    where: dict[str, Texts] = Field(
        default_factory=dict, description="Takes only the rows that match in every one of these columns."
    )
    unless: dict[str, Texts] = Field(
        default_factory=dict, description="Leaves out the rows that match in any of these columns."
    )
    applicant_id: Source | None = Field(
        None, description="The person. Without it, the visitor's or the application's is taken."
    )

    def sources(self) -> dict[str, Source]:
        """The fields that are read as text."""
        return {name: value for name, value in self if type(value) is Source}

    def columns(self) -> list[str]:
        return [*self.where, *self.unless, *(name for source in self.sources().values() for name in source.column)]

    def number_columns(self) -> list[str]:
        return []


class Visitors(Rows):
    applicant_id: Source = Field(description="The person.")
    visitor_id: Source = Field(description="A cookie or the like, which this row links to the person.")
    time: TimeSource | None = Field(None, description="When they were linked. Without it, an import takes always.")

    def columns(self) -> list[str]:
        return [*super().columns(), *(self.time.column if self.time else ()), *self.number_columns()]

    def number_columns(self) -> list[str]:
        return [self.time.plus] if self.time and isinstance(self.time.plus, str) else []


class Events(Rows):
    topic: ClassVar[str]
    # The fields that take only certain values.
    choices: ClassVar[dict[str, tuple[str, ...]]] = {}

    event_id: Source | None = Field(None, description="By default, an id is derived from what the event says.")
    application_id: Source | None = Field(None, description="The application that the event belongs to.")
    time: TimeSource | None = Field(None, description="When it happened. An outcome may have none.")
    order: str | None = Field(
        None, description="A column of whole numbers, or `#row`, that orders events of equal time."
    )
    attributes: dict[str, Attribute] = Field(
        default_factory=dict, max_length=MAX_ATTRIBUTES, description="The attributes to give each event, by name."
    )
    wide: Wide | None = Field(None, description="Makes an event for each offset from the row's time.")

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
    time: TimeSource = Field(description="When it happened.")
    action: Source = Field(description="What the person did.")
    visitor_id: Source | None = Field(None, description="A cookie or the like, for rows that name no applicant.")
    journey: Journey | None = Field(None, description="Groups actions that carry no application id into journeys.")
    cut_ms: Duration | None = Field(
        None, alias="cut", description="Drops a journey's actions from this long before its end on."
    )

    def sources(self) -> dict[str, Source]:
        session = self.journey and self.journey.session
        return super().sources() | ({"session": session} if session else {})


class Applications(Events):
    topic = topics.APPLICATIONS
    application_id: Source = Field(description="The application's id.")
    time: TimeSource = Field(description="When it was submitted.")
    visitor_id: Source | None = Field(None, description="A cookie or the like, for rows that name no applicant.")
    session: Source | None = Field(None, description="The session that is the application's journey.")
    once: bool = Field(False, description="Keeps only each application's first row.")


class Outcomes(Events):
    topic = topics.OUTCOMES
    choices: ClassVar = {"outcome": STATUSES}
    application_id: Source = Field(description="The application's id.")
    outcome: Source = Field(description="`approved`, `rejected`, `drawn`, `overdue`, `repaid` or `abandoned`.")
    period: Source | None = Field(None, description="The number of the instalment that went overdue.")
    once: bool = Field(False, description="Keeps only each application's first row of each outcome.")


class Applicants(Events):
    topic = topics.APPLICANTS
    applicant_id: Source = Field(description="The person.")
    time: TimeSource = Field(description="When the person said so.")
    time_zone: Source | None = Field(None, description="The person's IANA time zone.")
    erase: Source | None = Field(None, description="A flag that asks for the person's erasure.")
    consent: dict[str, Source] = Field(
        default_factory=dict, description="By channel, a flag that says whether the person may be contacted."
    )

    def sources(self) -> dict[str, Source]:
        return super().sources() | {f"consent:{channel}": source for channel, source in self.consent.items()}


class Interventions(Events):
    topic = topics.INTERVENTIONS
    choices: ClassVar = {
        "status": ("send", "holdout", "suppressed"),
        "trigger": ("dropoff_risk", "stalled", "undrawn"),
    }
    application_id: Source = Field(description="The application's id.")
    time: TimeSource = Field(description="When the contact was made or withheld.")
    status: Source = Field(description="`send`, `holdout` or `suppressed`.")
    channel: Source = Field(Source(value="unknown"), description="The channel of the contact.")
    rule: Source = Field(Source(value="imported"), description="The rule that asked for it.")
    trigger: Source = Field(Source(value="stalled"), description="`dropoff_risk`, `stalled` or `undrawn`.")


class Mapping(Spelling):
    complete_until: AwareDatetime | None = Field(
        None, description="The time up to which every table is complete. By default, the latest event's."
    )
    whole_from_start: bool = Field(
        False, description="Nothing happened before the first event, so earlier windows are empty, not unknown."
    )
    tables: dict[str, TableSettings] = Field(description="Where one table's rows are.")
    visitors: list[Visitors] = Field(default_factory=list, description="Links visitors to applicants.")
    activity: list[Activity] = Field(default_factory=list, description="Makes an action of each row.")
    applications: list[Applications] = Field(default_factory=list, description="Makes an application of each row.")
    outcomes: list[Outcomes] = Field(default_factory=list, description="Makes outcomes of each row.")
    applicants: list[Applicants] = Field(
        default_factory=list, description="Makes a consent, a time zone or an erasure of each row."
    )
    interventions: list[Interventions] = Field(default_factory=list, description="Makes a past contact of each row.")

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
            if self.tables[rows.table].origin and ("#row" in rows.columns() or getattr(rows, "cut_ms", None)):
                raise ValueError(f"tables.{rows.table} is live, so it can have no `#row` or `cut`. Remove that")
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
