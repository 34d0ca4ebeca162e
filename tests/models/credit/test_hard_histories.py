"""Each of these gives a working model with a stated omission, or a note that names the cause."""

import polars as pl
import pytest

from lendstream.history.reader import History
from tests.models.credit.loans import FIELDS, applicants, lend, score, train

PEOPLE = applicants(500, policy="poor")
NO_MODEL = set()
ALL = {"p_approve", "p_draw", "p_default"}
CASES = {
    "no default": ({"people": PEOPLE.with_columns(period=0)}, ALL - {"p_default"}, "has 0 overdue"),
    "no mature label": ({"days": 5}, {"p_approve"}, "mob6"),
    "no rejects": ({"people": PEOPLE.with_columns(approved=True)}, ALL - {"p_approve"}, "no rejects"),
    "no draw stage": ({"kinds": ("approved", "rejected", "overdue", "repaid")}, ALL - {"p_draw"}, "no `drawn`"),
    "three defaults": (
        {"people": PEOPLE[:60].with_columns(period=(pl.int_range(60) < 3) * 2, approved=True, draw_day=1)},
        {"p_default"},
        "cross-validated",
    ),
    "all rejected": ({"people": PEOPLE.with_columns(approved=False)}, NO_MODEL, "0 approved and 500 rejected"),
    "no outcomes": ({"kinds": ()}, NO_MODEL, "no target has mature labels"),
    "no applications": ({"people": PEOPLE[:0]}, NO_MODEL, "no applications"),
    "only protected fields": ({"fields": ["gender"]}, NO_MODEL, "no field or feature is left"),
}


@pytest.mark.parametrize(("changes", "scores", "note"), CASES.values(), ids=CASES)
def test_hard_history(tmp_path, changes, scores, note):
    bundle = train(lend(tmp_path / "history", **{"people": PEOPLE, **changes}), tmp_path / "bundle")
    assert note in " ".join(bundle.notes)
    assert "nan" not in (bundle.path / "report.html").read_text().partition("</main>")[0].replace("dominant", "")
    if scores == NO_MODEL:
        assert bundle.credit is None
        return
    results = score(bundle, PEOPLE[:20])
    assert {name for name in ALL if getattr(results[0], name) is not None} == scores
    assert all(0 < p < 1 for result in results for p in result.targets.values())
    assert results[:1] + results[1:4] == score(bundle, PEOPLE[:1]) + score(bundle, PEOPLE[1:4])
    if "p_default" not in scores:
        assert not any(result.reasons for result in results)


def test_odd_fields_and_orphan_outcomes_are_reported_and_stay_text(tmp_path):
    markup = "<script>alert(1)</script>"
    people = PEOPLE.with_columns(
        pl.col("debt").alias(markup),
        gender=pl.when(pl.col("verified")).then(pl.lit(markup)).otherwise(pl.lit("b")),
        written_off=pl.col("period") > 0,
        ssn=pl.int_range(500).shuffle(0) * 7919 + 10**8,
        branch=pl.lit("one"),
    )
    folder = lend(tmp_path / "history", people, [*FIELDS, markup, "written_off", "branch", "ssn"]).path
    pl.read_parquet(folder / "applications.parquet")[30:].write_parquet(folder / "applications.parquet")
    bundle = train(History.open(folder), tmp_path / "bundle")
    report = (bundle.path / "report.html").read_text()
    for text in ("written_off is a suspected leak", "outcomes of 30 applications", "Too few defaults"):
        assert text in report and text in " ".join(bundle.notes)
    assert "leaves out branch: constant" in " ".join(bundle.notes)
    assert not {"ssn", "written_off", "gender"} & set(bundle.reference.fields) and "debt" in bundle.reference.fields
    assert markup not in report
    assert "&lt;script&gt;" in report
