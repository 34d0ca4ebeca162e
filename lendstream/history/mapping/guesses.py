"""Guesses what a file's columns are. A name only proposes a role: the values of the first rows must bear it out."""

import re
from dataclasses import dataclass
from pathlib import Path

import polars as pl

from lendstream.errors import UserError
from lendstream.events.values import FLAGS
from lendstream.history.columns import Kind
from lendstream.history.mapping.cell_values import has_value
from lendstream.history.mapping.files import NoHeaderError, open_file, plain_name
from lendstream.history.mapping.formats import READERS
from lendstream.history.mapping.loading import cell, tidy
from lendstream.history.mapping.numbers import read_numbers
from lendstream.history.mapping.schema import STATUSES, TableSettings
from lendstream.history.mapping.timestamps import DATE_ORDERS, date_part, read_date

# For each field, patterns over plain column names, the likeliest first.
_NAMES = {
    "event_id": ["(event|trans|transaction|txn|tx|message)(id|uuid|no)"],
    "application_id": [
        "(application|loan|contract|case)(id|no|nr|number|ref)|case:concept:name",
        "app(id|no|nr|number|ref)|application|app|loan|contract|case",
    ],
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
        ".*(date|time|stamp|edat)",
    ],
}
_MEANINGS = {
    **{outcome: outcome for outcome in STATUSES},
    **dict.fromkeys(("good", "paid", "fullypaid", "paidoff", "paidinfull"), "repaid"),
    **dict.fromkeys(("bad", "default", "defaulted", "chargedoff", "writtenoff"), "overdue"),
    **dict.fromkeys(("current", "funded", "disbursed"), "drawn"),
    **dict.fromkeys(("declined", "denied"), "rejected"),
}
_SIGNS = ("%", "$", "€", "£", "¥", "₹")
_MOST_STATUSES = 100
_SOME_TIME = r"[0-9]{5}|[0-9][^0-9.,]+[0-9]|[0-9]\.[0-9]+\.[0-9]"
_EPOCH_TIME = r"^1[0-9]{9}([0-9]{3}){0,3}(\.[0-9]+)?$"


@dataclass(frozen=True)
class Sample:
    """The first rows of a table, and the guesses about them."""

    name: str
    settings: TableSettings
    # The cells of each column that has any, with null for no value.
    cells: dict[str, pl.Series]
    # The column for each field.
    fields: dict[str, str]
    # For each field left open, a column that has a fitting name but not fitting values.
    doubts: dict[str, str]

    def values(self, column: str) -> pl.Series:
        return self.cells[column].drop_nulls()

    def repeats(self, column: str) -> bool:
        return bool(self.values(column).is_duplicated().any())

    def determines(self, key: str, column: str) -> bool:
        """Whether rows with the same key nearly always agree on a column that is not the same throughout."""
        pairs = pl.DataFrame({"key": self.cells[key], "value": self.cells[column]}).drop_nulls()
        repeats = len(pairs) - pairs["key"].n_unique()
        return pairs["value"].n_unique() > 1 and pairs.n_unique() - pairs["key"].n_unique() <= repeats / 20


def take_sample(name: str, path: Path, settings: TableSettings) -> Sample:
    try:
        with open_file(path, settings) as file:
            batch = next(READERS[file.format](file, settings, None), None)
    except NoHeaderError:
        return take_sample(name, path, settings.model_copy(update={"header_row": 0}))
    if batch is None:
        raise UserError(f"{path} has no rows to draft from.")
    rows = tidy(batch, settings)
    texts = {column: rows[cell(column)] for column in batch.columns if rows[cell(column)].count()}
    cells = {column: text.set(~has_value(text), None) for column, text in texts.items()}
    sample = Sample(name, settings, cells, {}, {})
    for field, patterns in _NAMES.items():
        free = [column for column in cells if column not in sample.fields.values()]
        named = dict.fromkeys(c for pattern in patterns for c in free if re.fullmatch(pattern, plain_name(c)))
        fitting = [column for column in named if _fits(field, sample.values(column))]
        if field == "time":
            # A time in a spelling that needs a `format` is taken too, so that the import stops and asks for it.
            unread = [column for column in named if sample.values(column).str.contains(_SOME_TIME).all()]
            fitting = fitting or unread or [column for column in free if holds_dates(sample.values(column))]
        if fitting:
            sample.fields[field] = _most_precise(sample, fitting[0]) if field == "time" else fitting[0]
        elif named:
            sample.doubts[field] = next(iter(named))
    if "application_id" in sample.fields and not _repeats_as_an_id(sample):
        sample.doubts["application_id"] = sample.fields.pop("application_id")
    return sample


def _repeats_as_an_id(sample: Sample) -> bool:
    """Whether the rows that share an `application_id` can be about one application: one person's, or a log's."""
    key, applicant = sample.fields["application_id"], sample.fields.get("applicant_id")
    if not sample.repeats(key):
        return True
    if applicant and sample.values(applicant).n_unique() > 1:
        return sample.determines(key, applicant)
    return bool(sample.fields.keys() & {"time", "action"})


def _fits(field: str, values: pl.Series) -> bool:
    """Whether a column's values could be those of the field."""
    distinct = values.unique()
    if field == "time":
        return holds_dates(values) or (len(values) > 0 and values.str.contains(_EPOCH_TIME).all())
    if distinct.is_empty() or holds_dates(values.filter(~values.str.contains("^[0-9]+$"))):
        return False
    if field == "period":
        return distinct.str.contains(r"^[0-9]{1,3}(\.0)?$").all()
    if field in ("outcome", "action"):
        return not _are_amounts(distinct) and (field == "action" or len(distinct) <= _MOST_STATUSES)
    if field == "event_id":
        return 2 * len(distinct) > len(values)
    words = distinct.str.to_lowercase().is_in([word for word in FLAGS if word.isalpha()]).all()
    # A handful of values among many rows name a site or a product, not a person or an application.
    return not words and not _are_amounts(distinct) and (len(values) < 10 or len(distinct) >= min(len(values) / 5, 10))


def _are_amounts(distinct: pl.Series) -> bool:
    """Unlike ids and codes, amounts have decimals or signs, or are nearly all round."""
    if number_signs(distinct) is None:
        return False
    round_count = distinct.str.contains(r"^[1-9][0-9]+[05]([.,]0+)?$").sum()
    return distinct.str.contains(r"[.,][0-9]*[1-9]|[^-0-9.,]").any() or round_count >= max(3, 0.9 * len(distinct))


def _most_precise(sample: Sample, column: str) -> str:
    """The column, or if it holds only dates, one that gives a time of day for the same dates."""
    days = _days(sample.cells[column])
    if sample.values(column).str.contains(":").any() or not holds_dates(sample.values(column)):
        return column
    for other in sample.cells:
        timed = sample.values(other).str.contains(":").any() and holds_dates(sample.values(other))
        if timed and sum(bool(a & b) for a, b in zip(days, _days(sample.cells[other]), strict=True)) > len(days) / 2:
            return other
    return column


def _days(cells: pl.Series) -> list[set[int | None]]:
    """The days that each of the first cells could mean."""
    dates = pl.select(date_part(pl.lit(cells.head(20).fill_null("")))).to_series()
    return [{read_date(date, order) for order in DATE_ORDERS} - {None} for date in dates]


def is_key(sample: Sample, column: str) -> bool:
    """Whether the column could be the id of a table with one row for each application."""
    free = column not in sample.fields.values() and not sample.cells[column].has_nulls()
    return free and not sample.repeats(column) and _fits("application_id", sample.values(column))


def is_activity(sample: Sample) -> bool:
    """Whether the table is a log of actions, with many rows for a person or an application."""
    fields = sample.fields
    whose = [fields[field] for field in ("application_id", "applicant_id", "visitor_id", "session") if field in fields]
    if not whose or is_outcome_log(sample):
        return False
    if "action" in fields and fields.keys() & {"event_id", "session", "visitor_id"}:
        return True
    if repeats_loans(sample):
        return False
    return sample.repeats(whose[0]) and ("action" in fields or not fields.keys() & {"application_id", "outcome"})


def repeats_loans(sample: Sample) -> bool:
    """Whether the table has each loan several times over with the same time, such as once for each repayment."""
    key, time = sample.fields.get("application_id", ""), sample.fields.get("time")
    if key not in sample.cells or not sample.repeats(key) or "outcome" not in sample.fields:
        return False
    return time is None or sample.determines(key, time)


def numbered_families(sample: Sample) -> dict[str, list[str]]:
    """Columns such as bill_1, bill_2 and bill_3, which may be one for each month."""
    families: dict[str, list[str]] = {}
    for column in sample.cells:
        cells = sample.values(column)
        if (stem := re.fullmatch(r"(.*?[^\W_0-9])[\W_]*[0-9][\W_0-9]*", column)) and guess_kind(
            column, cells
        ) == "number":
            families.setdefault(stem[1], []).append(column)
    width = max(map(len, families.values()), default=0)
    return {stem: columns for stem, columns in families.items() if len(columns) == width >= 3}


def is_outcome_log(sample: Sample) -> bool:
    """Whether the table lists what became of applications: it names each at several times, or is called so."""
    if not {"outcome", "time", "application_id"} <= sample.fields.keys():
        return False
    ids = sample.values(sample.fields["application_id"])
    repeated = ids.n_unique() < 0.9 * len(ids) and not repeats_loans(sample)
    return repeated or bool(re.search("outcome|decision", sample.name))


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
    if number_signs(cells) is not None:
        return "number"
    return "flag" if cells.str.to_lowercase().is_in(list(FLAGS)).all() else "text"


def number_signs(cells: pl.Series) -> list[str] | None:
    """The signs to strip for every cell to be a number, or None if the cells are not numbers."""
    signs = [sign for sign in _SIGNS if cells.str.contains(sign, literal=True).any()]
    return signs if any(not read_numbers(cells, mark, signs).has_nulls() for mark in ".,") else None


def holds_dates(cells: pl.Series) -> bool:
    """Whether the first cells are all dates, with or without a time of day."""
    head = cells.head(20)
    return len(head) > 0 and all(_days(head)) and not head.str.contains("^[0-9]+[.,][0-9]+$").any()
