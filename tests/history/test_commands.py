import json
from pathlib import Path

import pytest

from lendstream.cli.commands import import_, schema
from lendstream.config.labels import LabelSettings
from lendstream.errors import UserError
from lendstream.history.labels import credit_labels
from lendstream.history.mapping import pipeline
from lendstream.history.reader import History

MAPPINGS = Path(__file__).parents[2] / "examples" / "mappings"
LOANS = """Loan book

Loan No;Customer ID;Applied on;Amount;Recovered;Post code;Status
001;u;13.01.2024;1,5;0;01234;good
002;v;14.01.2024;2,5;9;56789;bad
"""
CLICKS = """event_id,customer_id,session_id,timestamp,event,device
1,u,s1,2024-01-12T23:50:00Z,start,d1
1,u,s1,2024-01-12T23:50:00Z,start,d1
2,w,s2,2024-01-01T10:00:00Z,start,d1
"""


@pytest.fixture
def drafted(tmp_path):
    """A drafted mapping, in which the user has set the time zone."""

    def draft(**files):
        for name, text in files.items():
            (tmp_path / f"{name}.csv").write_text(text)
        mapping = tmp_path / "mapping.toml"
        import_.run(*(tmp_path / f"{name}.csv" for name in files), draft=True, out=mapping)
        uncomment(mapping, "time_zone")
        return mapping

    return draft


def uncomment(mapping, start):
    mapping.write_text(mapping.read_text().replace(f"# {start}", start))


def test_a_draft_uses_a_loans_column_only_once_it_is_marked(drafted, tmp_path):
    mapping, out = drafted(loans=LOANS, clicks=CLICKS), tmp_path / "history"
    import_.run(mapping, out=out)
    history = History.open(out)
    assert history.attributes("applications") == {}
    assert history.attributes("activity") == {"device": {"text"}}
    labels = credit_labels(history, LabelSettings()).table
    assert labels.select("application_id", "applicant_id", "mob6").rows() == [("001", "u", 0), ("002", "v", 1)]
    uncomment(mapping, "Amount")
    uncomment(mapping, '"Post code"')
    import_.run(mapping, out=out, overwrite=True)
    assert History.open(out).attributes("applications") == {"Amount": {"number"}, "Post code": {"text"}}


def test_a_draft_from_a_bare_wide_table(drafted, tmp_path):
    mapping = drafted(cards='bill1,bill2,bill3,"a""\nb",is_bad\n1,2,3,x,0\n4,5,6,y,1\n')
    head, monthly = mapping.read_text().split("below.\n")
    monthly, tail = monthly.split("\n\n", 1)
    mapping.write_text("\n".join([head, monthly.replace("# ", ""), tail]))
    import_.run(mapping, out=tmp_path / "history")
    history = History.open(tmp_path / "history")
    assert history.scan("activity").sort("applicant_id", "time").collect()["number:bill"].to_list() == [
        3,
        2,
        1,
        6,
        5,
        4,
    ]
    assert credit_labels(history, LabelSettings()).table["mob6"].to_list() == [0, 1]


def test_a_dry_run_reports_and_writes_nothing(drafted, tmp_path, capsys):
    outcomes = "loan_id,date,outcome\n001,2024-01-01,approved\n1,2024-02-01,drawn\n002,2024-02-01,sold\n"
    mapping = drafted(loans=LOANS, clicks=CLICKS, outcomes=outcomes)
    with pytest.raises(UserError, match="unknown outcomes"):
        import_.run(mapping, dry_run=True, out=tmp_path / "history")
    report = capsys.readouterr().out
    for line in (
        "clicks: 3 rows from clicks.csv",
        "applications: 2 from 2024-01-13T00:00:00.000Z to 2024-01-14T00:00:00.000Z",
        "Unknown outcomes: 1, namely 'sold' (1)",
        "Repeats of an event_id, which are ignored: 1",
        "outcomes of no known application: 1, such as '1'",
        "Outcomes dated before their application: 1, such as '001'",
        "Visits matched to an application: 1 of 2 (50.0%)",
    ):
        assert line in report
    assert not (tmp_path / "history").exists()


def test_nothing_is_overwritten_unasked_or_left_half_written(drafted, tmp_path, monkeypatch):
    mapping, out = drafted(loans=LOANS), tmp_path / "history"
    import_.run(mapping, out=out)
    before = {path: path.is_file() and path.read_bytes() for path in tmp_path.rglob("*")}
    with pytest.raises(UserError, match="--overwrite"):
        import_.run(mapping, out=out)
    with pytest.raises(UserError, match="which the import reads"):
        import_.run(mapping, out=tmp_path, overwrite=True)

    def interrupted(folder, *_, **__):
        folder.mkdir()
        (folder / "applications.parquet").touch()
        raise KeyboardInterrupt

    monkeypatch.setattr(pipeline, "write_history", interrupted)
    with pytest.raises(KeyboardInterrupt):
        import_.run(mapping, out=out, overwrite=True)
    assert {path: path.is_file() and path.read_bytes() for path in tmp_path.rglob("*")} == before


@pytest.mark.parametrize(
    ("name", "lines"),
    [
        ("berka", ["activity: 54,694 ", "mob6: 76 of 682"]),
        ("bpic2012", ["activity: 230,921 ", "drop-off: 2,881 of 12,762", "credit: 2,246 of 9,881"]),
        ("bpic2012-xes", ["activity: 230,921 ", "drop-off: 2,881 of 12,762", "credit: 2,246 of 9,881"]),
        ("bpic2012-offers", ["applications: 13,087 ", "draw_90: 2,246 of"]),
        ("clickstream", ["activity: 322,173 ", "drop-off: 18,730 of 24,236"]),
        ("gmsc", ["mob6: 10,026 of 150,000"]),
        ("hillstrom", ["interventions: 42,613 ", "applications: 6,156 "]),
        ("lendingclub", ["outcome rejected: 2,749", "mob6: 5,670 of 39,786"]),
        ("taiwan", ["activity: 180,000 ", "mob6: 6,636 of 30,000"]),
    ],
)
def test_example_mappings(public_data, capsys, name, lines):
    import_.run(MAPPINGS / f"{name}.toml", data=public_data, dry_run=True)
    report = capsys.readouterr().out
    assert [line for line in lines if line not in report] == []


def test_schema(capsys):
    schema.run()
    schemas = json.loads(capsys.readouterr().out)
    assert {"activity", "applicants", "credit-scores", "dead-letters"} <= schemas.keys()
    schema.run("outcomes")
    assert json.loads(capsys.readouterr().out) == schemas["outcomes"]
    assert set(schemas["outcomes"]["required"]) == {"event_id", "applicant_id", "application_id", "time", "outcome"}
    with pytest.raises(UserError, match="one of activity"):
        schema.run("loans")
