"""Guesses what a file's columns are, from their names and first rows."""

import re
from dataclasses import dataclass
from pathlib import Path
from typing import get_args

import polars as pl

from lendstream.errors import UserError
from lendstream.events.inputs import OutcomeName
from lendstream.events.values import FLAGS
from lendstream.history.columns import Kind
from lendstream.history.mapping.cell_values import has_value, read_numbers
from lendstream.history.mapping.files import open_file, plain_name
from lendstream.history.mapping.formats import READERS
from lendstream.history.mapping.loading import cell, tidy
from lendstream.history.mapping.schema import TableSettings
from lendstream.history.mapping.timestamps import DATE_ORDERS, date_part, read_date

# For each field, patterns over plain column names, the likeliest first.
_NAMES = {
    "event_id": ["(event|trans|transaction|txn|tx|message)(id|uuid|no)"],
    "application_id": ["(application|app|loan|contract|case)(id|no|nr|number|ref)?|case:concept:name"],
    "applicant_id": [
        "(applicant|customer|client|user|borrower|person|member|account|cust)(id|no|nr|number)",
        "applicant|customer|client|user|borrower",
    ],
    "visitor_id": ["(visitor|anonymous|anon|cookie|userpseudo)(id)?"],
    "session": ["(session|visit)id|session"],
    "action": [
        "action|event|eventname|eventtype|activity|concept:name|verb",
        "page|pagetype|screen|step|type|operation",
    ],
    "outcome": [
        "outcome|(loan|final|application)?status|decision|result|goodbad|good/bad",
        "(is)?(bad|good|default|defaulted)(flag|loan)?|target|label|default.*|.*dlq.*",
    ],
    "period": ["period|instal+ment(no|number)?"],
    "time": [
        "time|timestamp|ts|datetime|time:timestamp",
        "(application|applied|submitted|submission|created|event|issue)(at|on|d|date|time)?",
        "date|day",
        ".*(date|time|timestamp|edat)",
    ],
}
_MEANINGS = {
    **{outcome: outcome for outcome in get_args(OutcomeName)},
    **dict.fromkeys(("good", "paid", "fullypaid", "paidoff", "paidinfull"), "repaid"),
    **dict.fromkeys(("bad", "default", "defaulted", "chargedoff", "writtenoff"), "overdue"),
    **dict.fromkeys(("current", "funded", "disbursed"), "drawn"),
    **dict.fromkeys(("declined", "denied"), "rejected"),
}


@dataclass(frozen=True)
class Sample:
    name: str
    values: dict[str, pl.Series]
    fields: dict[str, str]


def take_sample(name: str, path: Path, settings: TableSettings) -> Sample:
    with open_file(path, settings) as file:
        batch = next(READERS[file.format](file, settings, None), None)
    if batch is None:
        raise UserError(f"{path} has no rows to draft from.")
    rows = tidy(batch, settings)
    values = {column: rows[cell(column)].drop_nulls() for column in batch[1]}
    values = {column: cells.filter(has_value(cells)) for column, cells in values.items() if len(cells)}
    fields: dict[str, str] = {}
    for field, patterns in _NAMES.items():
        free = [column for column in values if column not in fields.values()]
        found = (column for pattern in patterns for column in free if re.fullmatch(pattern, plain_name(column)))
        if column := next(found, None):
            fields[field] = column
    if "time" not in fields and (dated := [column for column, cells in values.items() if holds_dates(cells)]):
        fields["time"] = dated[0]
    return Sample(name, values, fields)


def is_activity(sample: Sample) -> bool:
    """A loan table has one row for each application, and a log has many."""
    fields = sample.fields
    whose = [fields[field] for field in ("application_id", "applicant_id", "visitor_id", "session") if field in fields]
    if not whose or is_outcome_log(sample):
        return False
    if "action" in fields and fields.keys() & {"event_id", "session", "visitor_id"}:
        return True
    repeats = sample.values[whose[0]].is_duplicated().any()
    return repeats and ("action" in fields or not fields.keys() & {"application_id", "outcome"})


def numbered_families(sample: Sample) -> dict[str, list[str]]:
    """Columns such as bill_1, bill_2 and bill_3, which may be one for each month."""
    families: dict[str, list[str]] = {}
    for column, cells in sample.values.items():
        if (stem := re.fullmatch(r"(.*?[^\W_0-9])[\W_]*[0-9][\W_0-9]*", column)) and guess_kind(
            column, cells
        ) == "number":
            families.setdefault(stem[1], []).append(column)
    width = max(map(len, families.values()), default=0)
    return {stem: columns for stem, columns in families.items() if len(columns) == width >= 3}


def is_outcome_log(sample: Sample) -> bool:
    """Unlike a loan table, it names an application many times, or is called so."""
    if not {"outcome", "time", "application_id"} <= sample.fields.keys():
        return False
    ids = sample.values[sample.fields["application_id"]]
    return ids.n_unique() < 0.9 * len(ids) or bool(re.search("outcome|decision", sample.name))


def guess_outcome(column: str, status: str) -> str | None:
    marks_bad = re.search("bad|default|dlq", plain_name(column)) and "good" not in plain_name(column)
    if marks_bad and status.lower() in FLAGS:
        return "overdue" if FLAGS[status.lower()] else "repaid"
    return _MEANINGS.get(plain_name(status))


def guess_kind(column: str, cells: pl.Series) -> Kind:
    if (
        re.search(r"(?i:(^|[\W_])(id|zip|postcode|phone|code|account))$|[a-z]I[Dd]$", column)
        or cells.str.contains(r"^0[0-9]|^[0-9]{16,}$").any()
    ):
        return "text"
    if any(not read_numbers(cells, mark, []).has_nulls() for mark in ".,"):
        return "number"
    return "flag" if cells.str.to_lowercase().is_in(list(FLAGS)).all() else "text"


def holds_dates(cells: pl.Series) -> bool:
    dates = pl.select(date_part(pl.lit(cells.head(20)))).to_series()
    return len(dates) > 0 and all(
        not re.fullmatch(r"[0-9]+[.,][0-9]+", date) and any(read_date(date, order) for order in DATE_ORDERS)
        for date in dates
    )
