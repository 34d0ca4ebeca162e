import pytest
from pydantic import ValidationError

from lendstream.config.labels import LabelSettings
from lendstream.history.labels import TARGETS, credit_labels
from lendstream.history.reader import History
from tests.support.histories import DAY_MS, START_MS, event, write_lines

_ = None
# An old book, so that the history has draws, defaults and an open loan whatever the case adds.
BOOK = {"open": [(-900, "drawn")], "bad": [(-900, "drawn"), (-800, "overdue", 2)]}


def loans(book):
    return {
        "applications": [
            event(min([0, *(o[0] for o in outcomes)]), application_id=name) for name, outcomes in book.items()
        ],
        "outcomes": [
            event(day, application_id=name, outcome=outcome, period=period[0] if period else None)
            for name, outcomes in book.items()
            for day, outcome, *period in outcomes
        ],
    }


def labels_of(history, settings=None):
    labels = credit_labels(history, settings or LabelSettings())
    return {row["application_id"]: [row[target] for target in TARGETS] for row in labels.table.to_dicts()}


@pytest.mark.parametrize(
    ("outcomes", "until_day", "expected"),
    [
        ([], 999, [_, _, _, _, _, _]),
        ([(1, "abandoned")], 999, [_, _, _, _, _, _]),
        ([(0, "rejected")], 999, [0, _, _, _, _, _]),
        ([(0, "rejected"), (1, "approved")], 2, [1, _, _, _, _, _]),
        ([(0, "approved"), (1, "rejected")], 999, [0, _, _, _, _, _]),
        ([(5, "approved")], 34.9, [1, _, _, _, _, _]),
        ([(5, "approved")], 35, [1, 0, _, _, _, _]),
        ([(5, "approved")], 95, [1, 0, 0, _, _, _]),
        ([(5, "approved"), (6, "drawn")], 7, [1, 1, 1, _, _, _]),
        ([(5, "approved"), (35, "drawn")], 40, [1, 1, 1, _, _, _]),
        ([(5, "approved"), (36, "drawn")], 40, [1, 0, 1, _, _, _]),
        ([(1, "drawn")], 60.9, [1, 1, 1, _, _, _]),
        ([(1, "drawn")], 61, [1, 1, 1, 0, _, _]),
        ([(1, "drawn")], 211, [1, 1, 1, 0, 0, 0]),
        # A young cohort's early defaults and early repayments wait with its open loans.
        ([(0, "drawn"), (60, "overdue", 1)], 100, [1, 1, 1, 1, _, _]),
        ([(0, "drawn"), (10, "repaid")], 100, [1, 1, 1, 0, _, _]),
        ([(0, "drawn"), (120, "overdue", 3), (150, "overdue", 4)], 999, [1, 1, 1, 0, 1, 1]),
        ([(0, "drawn"), (240, "overdue", 7)], 999, [1, 1, 1, 0, 0, 0]),
        ([(0, "drawn"), (100, "overdue")], 999, [1, 1, 1, _, _, 1]),
        ([(100, "repaid")], 999, [1, _, _, 0, 0, 0]),
    ],
)
def test_a_loan(history_of, outcomes, until_day, expected):
    assert labels_of(history_of(until_day, **loans(BOOK | {"case": outcomes})))["case"] == expected


def test_a_closed_book_is_labelled_however_young(history_of):
    history = history_of(**loans({"good": [(0, "repaid")], "bad": [(0, "overdue")], "no": [(0, "rejected")]}))
    assert labels_of(history) == {"good": [1, _, _, _, _, 0], "bad": [1, _, _, _, _, 1], "no": [0, _, _, _, _, _]}
    assert any("lack their open loans" in note for note in credit_labels(history, LabelSettings()).notes)


def test_outcomes_that_a_lender_never_records_are_not_taken_as_absent(history_of):
    assert labels_of(history_of(999, **loans({"a": [(0, "approved")]})))["a"] == [1, _, _, _, _, _]
    assert labels_of(history_of(999, **loans({"a": [(0, "drawn")]})))["a"] == [1, 1, 1, _, _, _]


@pytest.mark.parametrize(("undated", "expected"), [(1, [1, 0, 0]), (3, [1, _, _])])
def test_draws_are_not_labelled_if_many_loans_lack_theirs(history_of, undated, expected):
    book = {f"loan {number}": [(0, "repaid" if number < undated else "drawn")] for number in range(40)}
    history = history_of(999, **loans(book | {"offer": [(0, "approved")]}))
    assert labels_of(history)["offer"][:3] == expected
    assert any("closed with no `drawn`" in note for note in credit_labels(history, LabelSettings()).notes)


def test_horizons_are_configurable(history_of):
    settings = LabelSettings.model_validate({"draw_30": "1d", "instalment": "7d", "overdue_after": "1d"})
    history = history_of(24, **loans(BOOK | {"case": [(2, "drawn")]}))
    assert labels_of(history, settings)["case"] == [1, 0, 1, 0, 0, _]
    with pytest.raises(ValidationError, match="draw_90"):
        LabelSettings.model_validate({"draw_30": "91d"})


def test_the_horizon_can_be_longer(history_of):
    book = {"ninth": [(0, "drawn"), (300, "overdue", 9)], "young": [(200, "drawn")]}
    history = history_of(500, **loans(BOOK | book))
    assert any("1 of 2 overdue loans became so after" in note for note in credit_labels(history, LabelSettings()).notes)
    labels = credit_labels(history, LabelSettings(horizon=12))
    found = {name: rest for name, *rest in labels.table.select("application_id", "mob6", "mob12").rows()}
    assert found == {"open": [0, 0], "bad": [1, 1], "ninth": [0, 1], "young": [0, _]}
    assert labels.meanings["mob12"] == "overdue by instalment 12"


def test_days_past_due_say_which_overdue_loans_are_defaults(history_of):
    events = loans(
        {name: [(0, "drawn"), (100, "overdue", 2)] for name in ("cured", "bad", "unsaid")} | {"new": [(750, "drawn")]}
    )
    for outcome in events["outcomes"]:
        if outcome["outcome"] == "overdue":
            outcome["attributes"] = {"days_past_due": {"cured": 45, "bad": 90}.get(outcome["application_id"])}
    found = labels_of(history_of(999, **events), LabelSettings(days_past_due=90))
    assert {name: labels[-1] for name, labels in found.items()} == {"cured": 0, "bad": 1, "unsaid": _, "new": _}


def test_days_past_due_that_the_history_lacks_give_no_labels(history_of):
    labels = credit_labels(history_of(999, **loans(BOOK)), LabelSettings(days_past_due=90))
    assert labels.table["mob6"].count() == 0
    assert any("lack the attribute" in note for note in labels.notes)


def test_undated_defaults_are_called_lifetime_defaults(history_of):
    labels = credit_labels(history_of(**loans({"good": [(0, "repaid")], "bad": [(0, "overdue")]})), LabelSettings())
    assert labels.meanings["mob6"] == "overdue at any time in the loan's life"


def test_an_application_sent_twice_counts_from_the_first(history_of):
    history = history_of(applications=[event(day, application_id="a") for day in (3, 1)])
    assert credit_labels(history, LabelSettings()).table["time"].to_list() == [START_MS + DAY_MS]


def test_a_view_of_the_past_knows_less(history_of):
    history = history_of(999, **loans(BOOK | {"case": [(0, "drawn"), (120, "overdue", 3)]}))
    assert labels_of(history.before(START_MS + 100 * DAY_MS))["case"] == [1, 1, 1, 0, _, _]


def test_loans_do_not_mature_across_a_gap_between_histories(tmp_path):
    old = write_lines(tmp_path / "old", **loans(BOOK | {"case": [(0, "drawn")]}))
    new = write_lines(tmp_path / "new", activity=[event(400, action="login")])
    history = History.open(new, old)
    assert labels_of(history)["case"] == [1, 1, 1, _, _, _]
    assert "No history covers" in history.notes[0]
