"""Files as people save them give the same history as clean ones, or a message that names the cause."""

import csv
import gzip
import io
import json
import zipfile
from datetime import date

import openpyxl
import polars as pl
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from lendstream.errors import UserError
from lendstream.history.reader import History

MAPPING = """
time_zone = "UTC"
[tables.loans]
file = "loans.*"
{}
[[applications]]
table = "loans"
application_id = "loan_id"
time = "applied"
attributes = {{ amount = "number", purpose = "text" }}
"""
CLEAN = "loan_id,applied,amount,purpose\n007,2024-01-05,1200.5,café\n008,2024-02-13,30,\n"
SEMICOLONS = "loan_id;applied;amount;purpose\n007;5.1.2024;1.200,50;café\n008;13.2.2024;30;\n"
TYPED = pl.DataFrame(
    {
        "loan_id": ["007", "008"],
        "applied": [date(2024, 1, 5), date(2024, 2, 13)],
        "amount": [1200.5, 30],
        "purpose": ["café", None],
    }
)


def saved(write):
    write(buffer := io.BytesIO())
    return buffer.getvalue()


def zipped(**members):
    def write(buffer):
        with zipfile.ZipFile(buffer, "w") as archive:
            for name, text in members.items():
                archive.writestr(f"{name}.csv", text)

    return saved(write)


def workbook(**sheets):
    book = openpyxl.Workbook()
    for name, rows in sheets.items():
        sheet = book.create_sheet(name)
        for row in rows:
            sheet.append(row)
    return saved(book.save)


SHEET = [["Loan book"], [], TYPED.columns, *TYPED.rows()]
XES = """<log xmlns="http://www.xes-standard.org/"><global><string key="purpose" value="none"/></global><trace>
<event><string key="loan_id" value="007"/><date key="applied" value="2024-01-05T01:00:00.000+01:00"/>
<float key="amount" value="1200.5"/><string key="purpose" value="café"/></event>
<event><string key="loan_id" value="008"/><date key="applied" value="2024-02-13T00:00:00Z"/>
<int key="amount" value="30"/></event></trace></log>"""


@pytest.fixture(scope="module")
def clean(imported):
    return imported(MAPPING.format(""), {"loans.csv": CLEAN}).rows("applications")


def test_a_clean_file(clean):
    assert [row[1:] for row in clean] == [
        ("007", "2024-01-05 00:00:00", "007", {"amount": 1200.5, "purpose": "café"}),
        ("008", "2024-02-13 00:00:00", "008", {"amount": 30, "purpose": None}),
    ]


def test_derived_ids_never_change(clean):
    """Histories imported months apart must agree on them."""
    assert [row[0] for row in clean] == ["d008d18f4732a6d9b56d", "5b03dd3f47dc4adff676"]


PAIRS = "".join(
    json.dumps(row | {"params": [{"key": "sum", "value": {"string_value": None, "double_value": amount}}]}, default=str)
    + "\n"
    for row, amount in zip(TYPED.drop("amount").to_dicts(), TYPED["amount"], strict=True)
)
VARIANTS = {
    "semicolons and decimal commas": ("csv", SEMICOLONS, ""),
    "tabs": ("tsv", CLEAN.replace(",", "\t"), ""),
    "byte-order mark and CRLF": ("csv", "\ufeff" + CLEAN.replace("\n", "\r\n"), ""),
    "other headers": ("csv", CLEAN.replace("loan_id,applied", " Loan ID ,APPLIED"), ""),
    "empty rows": ("csv", CLEAN.replace("\n", "\n\n,,,\n  \n"), ""),
    "title": ("csv", "Loans, 2024\n\n" + CLEAN, ""),
    "padded title": ("csv", "Loans;;;\n;;;\n" + SEMICOLONS, ""),
    "no final line end": ("csv", CLEAN.strip(), ""),
    "cp1252": ("csv", CLEAN.encode("cp1252"), 'encoding = "cp1252"'),
    "utf-16": ("txt", CLEAN.encode("utf-16"), 'encoding = "utf-16"'),
    "currency": ("csv", CLEAN.replace("1200.5", '"$1,200.50"'), 'strip = "$"'),
    "a word for missing": ("csv", CLEAN.replace("30,", "30,-"), 'missing = "-"'),
    "gzip": ("csv.gz", gzip.compress(CLEAN.encode()), ""),
    "zip": ("zip", zipped(loans=CLEAN), ""),
    "zip member": ("zip", zipped(notes="x", loans=CLEAN), 'member = "loans.csv"'),
    "xlsx beside notes": ("xlsx", workbook(notes=[["Read me"]], loans=SHEET), ""),
    "xlsx sheet": ("xlsx", workbook(old=SHEET[:-1], new=SHEET), 'sheet = "new"'),
    "parquet": ("parquet", saved(TYPED.write_parquet), ""),
    "keys in two spellings": ("jsonl", TYPED.write_ndjson().replace("amount", "Amount", 1), ""),
    "json lines": ("jsonl", TYPED.write_ndjson(), ""),
    "json array": ("json", "\n" + TYPED.write_json().replace("},", "},\n"), ""),
    "keys and values": ("jsonl", PAIRS, "derive.amount = '\"params.sum\"'"),
    "xes": ("xes", XES, ""),
    "footer": ("csv", CLEAN.replace("\n008", "\nOthers,,,\n008") + '"Total: 1,230"\n', 'skip = ["Total", "Others"]'),
    "xlsx footer": ("xlsx", workbook(loans=[*SHEET, ["Total", None, 1230.5]]), 'skip = "Total"'),
}


@pytest.mark.parametrize(("suffix", "content", "setting"), VARIANTS.values(), ids=VARIANTS)
def test_the_same_history(imported, clean, suffix, content, setting):
    assert imported(MAPPING.format(setting), {f"loans.{suffix}": content}).rows("applications") == clean


def test_a_table_in_several_files(imported, clean):
    header, *rows = CLEAN.splitlines(keepends=True)
    files = {f"loans.{index}.csv": header + row for index, row in enumerate(reversed(rows))}
    assert imported(MAPPING.format(""), files | {"loans.none.csv": header}).rows("applications") == clean


def test_nested_keys_are_joined_by_dots(imported, clean):
    nested = TYPED.select("loan_id", "applied", "purpose", terms=pl.struct("amount"))
    mapping = MAPPING.format("").replace('"number"', '{ kind = "number", column = "terms.amount" }')
    for files in ({"loans.jsonl": nested.write_ndjson()}, {"loans.parquet": saved(nested.write_parquet)}):
        assert imported(mapping, files).rows("applications") == clean


@pytest.mark.parametrize("name", ["loans.csv", "loans.xlsx"])
def test_a_file_with_no_header(imported, clean, name):
    files = {name: CLEAN.split("\n", 1)[1] if name.endswith("csv") else workbook(loans=TYPED.rows())}
    mapping = MAPPING.replace('"loan_id"', '"#1"').replace('"applied"', '"#2"')
    for kind, column in [("number", "#3"), ("text", "#4")]:
        mapping = mapping.replace(f'"{kind}"', f'{{{{ kind = "{kind}", column = "{column}" }}}}')
    with pytest.raises(UserError, match=r"row 1 looks like data.*`header_row`"):
        imported(mapping.format(""), files)
    assert imported(mapping.format("header_row = 0"), files).rows("applications") == clean


JOINED = MAPPING.format('join.bureau = { on = "loan_id", to = "ref" }').replace(
    '"number"', '{ kind = "number", column = "bureau.debt" }'
)
JOINED += '[tables.bureau]\nfile = "bureau.csv"\ndecimal = ","\nmissing = -1\n'


def test_a_joined_table_is_read_by_its_own_settings(imported):
    files = {"loans.csv": CLEAN + "009,2024-03-01,5,\n", "bureau.csv": "ref;debt\n008;-1\n007;1.200\nNA;1\nNA;2\n"}
    result = imported(JOINED, files)
    assert [row["amount"] for row in result.table("applications")["attributes"]] == [1200, None, None]
    assert result.findings.tables[0].matches == {"bureau": 2}
    assert History.open(result.path).missing == {"applications": {"amount": [-1]}}


@pytest.mark.parametrize(
    ("bureau", "message"), [("007;1\n007;2\n", r"bureau\.csv row 3.*this key too"), ("7;1\n", "no row has a match")]
)
def test_a_doubtful_join_is_refused(imported, bureau, message):
    with pytest.raises(UserError, match=message):
        imported(JOINED, {"loans.csv": CLEAN, "bureau.csv": "ref;debt\n" + bureau})


REFUSALS = {
    "not UTF-8": ("csv", CLEAN.encode("cp1252"), "not UTF-8.*`encoding`"),
    "not UTF-8 further down": (
        "csv",
        (CLEAN[:31] + "1,2024-01-05,1,a\n" * 2000 + CLEAN[31:]).encode("cp1252"),
        "`encoding`",
    ),
    "no such column": ("csv", CLEAN.replace("amount", "sum"), 'no column "amount"; found "loan_id"'),
    "two such columns": ("csv", CLEAN.replace("purpose", "amount"), '2 columns named "amount"'),
    "long row": ("csv", CLEAN.replace("1200.5", "1200,5"), "row 2: expected 4 cells.*found 5"),
    "short row": ("csv", CLEAN + "009,2024-0", "row 4: expected 4 cells.*found 2"),
    "open quote": ("csv", CLEAN.replace("café", '"café'), "row 2: a quote is not closed"),
    "stray quotes": ("csv", CLEAN.replace("café", '"café') + '9,2024-01-05,1,"x\n', "row 2: a quote is not closed"),
    "UTF-16 with no mark": ("csv", CLEAN.replace("é", "e").encode("utf-16-le"), "`encoding`"),
    "an id as a number": ("csv", CLEAN.replace("1200.5", "9" * 18), "below 2"),
    "row as in a spreadsheet": ("csv", "Title\n" + CLEAN + " \n\n9,2024-01-05,x,\n", 'row 7, column "amount"'),
    "rounded id": ("csv", CLEAN.replace("007", "1.23457E+15"), "spreadsheet has rounded"),
    "no id": ("csv", CLEAN.replace("007", "NULL"), 'unless = { "loan_id" = "NULL" }'),
    "empty": ("csv", "", "no header"),
    "cut gzip": ("csv.gz", gzip.compress(CLEAN.encode())[:-12], "cannot be unpacked"),
    "two members": ("zip", zipped(a=CLEAN, b=CLEAN), "`member`"),
    "two sheets": ("xlsx", workbook(a=SHEET, b=SHEET), "`sheet`"),
    "not a workbook": ("xlsx", CLEAN, "cannot be read as a workbook"),
    "not Parquet": ("parquet", CLEAN, "cannot be read as Parquet"),
    "not JSON": ("jsonl", TYPED.write_ndjson() + "{", "row 3: expected one JSON object"),
    "no such key": ("jsonl", TYPED.drop("amount").write_ndjson(), 'no column "amount"'),
    "not XML": ("xes", XES[:-3], "not valid XML"),
    "unknown format": ("dat", CLEAN, "`format`"),
}


@pytest.mark.parametrize(("suffix", "content", "message"), REFUSALS.values(), ids=REFUSALS)
def test_refusals(imported, suffix, content, message):
    with pytest.raises(UserError, match=message):
        imported(MAPPING.format(""), {f"loans.{suffix}": content})


@settings(max_examples=20)
@given(st.lists(st.text("ab,;|\"'\\\t\n é", min_size=1, max_size=8), min_size=1, max_size=4), st.sampled_from(",;\t|"))
def test_quoted_text_survives_any_separator(imported, purposes, separator):
    rows = [[index, "2024-01-05", purpose, 1] for index, purpose in enumerate(purposes)]
    csv.writer(text := io.StringIO(), delimiter=separator).writerows(
        [["loan_id", "applied", "purpose", "amount"], *rows]
    )
    found = imported(MAPPING.format(""), {"loans.csv": text.getvalue()}).table("applications").sort("application_id")
    assert [row["purpose"] for row in found["attributes"]] == [purpose.strip() or None for purpose in purposes]


@settings(max_examples=60)
@given(
    st.sampled_from(
        ["semicolons and decimal commas", "gzip", "zip", "xlsx beside notes", "json lines", "json array", "xes"]
    ),
    st.data(),
)
def test_a_damaged_file_gives_rows_or_a_message(imported, variant, data):
    suffix, content, _ = VARIANTS[variant]
    content = content.encode() if isinstance(content, str) else content
    at = data.draw(st.integers(0, len(content)))
    damaged = content[:at] + data.draw(st.binary(max_size=2)) + content[at + data.draw(st.integers(0, 3)) :]
    try:
        assert imported(MAPPING.format(""), {f"loans.{suffix}": damaged}).rows("applications")
    except UserError as error:
        assert "loans" in str(error)
