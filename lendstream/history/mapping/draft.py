"""Drafts a mapping from the names and first rows of some files, for the user to check."""

import os
import re
from collections.abc import Iterator, Sequence
from pathlib import Path

import msgspec
from pydantic import ValidationError

from lendstream.errors import UserError, describe_invalid
from lendstream.history.mapping.files import open_file, plain_name
from lendstream.history.mapping.formats import filled_sheets
from lendstream.history.mapping.guesses import (
    Sample,
    guess_kind,
    guess_outcome,
    holds_dates,
    is_activity,
    is_key,
    is_outcome_log,
    number_signs,
    numbered_families,
    repeats_loans,
    take_sample,
)
from lendstream.history.mapping.schema import STATUSES, TableSettings

_PREAMBLE = """\
# A drafted mapping. Check each guess, then run: lendstream import THIS_FILE --dry-run

# Needed if any time or date has no zone:
# time_zone = "UTC"
# Needed if dates such as 01/02/2024 could be read two ways:
# date_order = "dmy"
"""


def draft_mapping(paths: Sequence[Path], folder: Path, encoding: str, format: str | None = None) -> str:
    """The mapping's text, with file names relative to `folder`."""
    lines, names = [_PREAMBLE], set()
    for path in paths:
        try:
            settings = TableSettings.model_validate(
                {"file": os.path.relpath(path.resolve(), folder.resolve()), "encoding": encoding, "format": format}
            )
        except ValidationError as error:
            raise UserError(describe_invalid(error)) from None
        with open_file(path, settings) as file:
            sheets = filled_sheets(file) if file.format == "xlsx" else []
        for sheet in sheets if len(sheets) > 1 else [None]:
            name = re.sub(r"\W+", "_", (sheet or path.name.split(".")[0]).lower())
            while name in names:
                name += "_2"
            names.add(name)
            sample = take_sample(name, path, settings.model_copy(update={"sheet": sheet}))
            lines += [*_table(sample), *_sections(sample), ""]
    return "\n".join(lines)


def _table(sample: Sample) -> Iterator[str]:
    settings = sample.settings
    yield f"[tables.{_key(sample.name)}]"
    yield f"file = {_quoted(settings.file[0])}"
    stated = settings.model_dump(include={"format", "sheet", "encoding"}, exclude_defaults=True)
    yield from (f"{key} = {_quoted(value)}" for key, value in stated.items())
    if settings.header_row == 0:
        yield "# The first row looks like data. If it is the header after all, put its number here:\nheader_row = 0"
    if signs := sorted({sign for column in sample.cells for sign in number_signs(sample.values(column)) or ()}):
        yield f"strip = [{', '.join(map(_quoted, signs))}]"


def _sections(sample: Sample) -> Iterator[str]:
    fields = sample.fields
    whose: list[str] = [field for field in ("applicant_id", "visitor_id", "application_id") if field in fields]
    if whose == ["applicant_id", "visitor_id"] and "action" not in fields and len(sample.cells) <= 3:
        yield from _section("visitors", sample, whose)
    elif is_activity(sample):
        yield from _activity(sample, whose)
    else:
        is_log = is_outcome_log(sample)
        if "application_id" not in fields:
            named = (column for column in sample.cells if plain_name(column) in ("id", "#1"))
            fields["application_id"] = next((column for column in named if is_key(sample, column)), "#row")
        statuses = sample.values(fields["outcome"]).unique().sort().to_list() if "outcome" in fields else []
        once = ["# A loan has several rows. This keeps one.\nonce = true"] * (not is_log and repeats_loans(sample))
        if not is_log:
            yield from _section("applications", sample, ["applicant_id", "application_id", "time"])
            yield from once
            yield from _attributes(
                "applications", sample, ["applicant_id", "application_id", "time", "outcome", "period"], marked=False
            )
            yield from _monthly(sample)
        if statuses:
            yield from _section("outcomes", sample, ["applicant_id", "application_id", "period", *["time"] * is_log])
            yield from once
            yield from _outcome_values(fields["outcome"], statuses, dated="time" in fields)


def _activity(sample: Sample, whose: list[str]) -> Iterator[str]:
    used = ["event_id", *whose, "time", "action"]
    yield from _section("activity", sample, used)
    if not whose:
        yield f"application_id = {_quoted(sample.fields['session'])}"
    if "action" not in sample.fields:
        yield f"action = {{ value = {_quoted(sample.name)} }}"
    if whose and "application_id" not in whose:
        yield "# If these are the steps of applying, group them into journeys:"
        session = sample.fields.get("session")
        yield f"journey = {{ session = {_quoted(session)} }}" if session else '# journey = { gap = "30m" }'
    # A loan's later status or balance may have been copied onto its events, so those need marking too.
    marked = "action" in sample.fields and not sample.fields.keys() & {"application_id", "outcome"}
    yield from _attributes("activity", sample, [*used, "session"], marked=marked)


def _monthly(sample: Sample) -> Iterator[str]:
    if families := numbered_families(sample):
        offsets = [-month for month in range(1, len(next(iter(families.values()))) + 1)]
        lines = [
            *_section(
                "activity", sample, ["applicant_id" if "applicant_id" in sample.fields else "application_id", "time"]
            ),
            'action = { value = "statement" }',
            f'wide = {{ offsets = {offsets}, unit = "months" }}',
            *(
                f'attributes.{_key(stem)} = {{ kind = "number", column = [{", ".join(map(_quoted, columns))}] }}'
                for stem, columns in families.items()
            ),
        ]
        yield "\n# If these columns are the months before the application, the latest first, remove the # below."
        yield from (f"# {line}" for line in "\n".join(lines).strip().split("\n") if not line.startswith("#"))


def _section(topic: str, sample: Sample, fields: list[str]) -> Iterator[str]:
    yield f"\n[[{topic}]]\ntable = {_quoted(sample.name)}"
    for field in fields:
        if field in sample.doubts and topic != "outcomes":
            yield f"# {_quoted(sample.doubts[field])} is not taken for {field}, as its values do not fit. Check that."
        if field == "time" and field not in sample.fields:
            yield "# No column looks like a time. Name one, or keep this, which sets the rows a minute apart:"
            yield 'time = { value = 2000-01-01T00:00:00Z, plus = "#row", unit = "minutes" }'
        elif field in sample.fields:
            yield f"{field} = {_quoted(sample.fields[field])}"


def _attributes(topic: str, sample: Sample, used: list[str], *, marked: bool) -> Iterator[str]:
    yield f"\n[{topic}.attributes]"
    if not marked:
        moment = "at application time" if topic == "applications" else "when the action happened"
        yield f"# Remove the # only from columns that were known {moment}. Any other would leak the outcome."
    taken = {sample.fields.get(field) for field in used}
    for column in sample.cells:
        cells = sample.values(column)
        if column not in taken and not holds_dates(cells):
            yield f'{"" if marked else "# "}{_key(column)} = "{guess_kind(column, cells)}"'


def _outcome_values(column: str, statuses: list[str], *, dated: bool) -> Iterator[str]:
    yield f"outcome.column = {_quoted(column)}\n\n[outcomes.outcome.values]"
    yield f"# One of {', '.join(STATUSES)}; a list of them; or [] for nothing yet."
    for status in list({status.lower(): status for status in statuses}.values())[:100]:
        meaning = guess_outcome(column, status)
        if meaning == "drawn" and not dated:
            yield "# With no dates, an open loan has no age, and so no label."
            yield '# To count it as good, make it "drawn" and set complete_until a year on, at the top.'
            meaning = "approved"
        yield f'{_key(status)} = "{meaning}"' if meaning else f'# {_key(status)} = "?"'


def _quoted(text: str) -> str:
    return msgspec.json.encode(text).decode().replace("\x7f", "\\u007f")


def _key(name: str) -> str:
    return name if re.fullmatch(r"[A-Za-z0-9_-]+", name) else _quoted(name)
