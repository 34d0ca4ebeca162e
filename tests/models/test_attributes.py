import polars as pl
import pytest

from lendstream.history.typed_columns import read_column
from lendstream.models.attributes import AttributeReader, Categories, number_or_none
from lendstream.models.reference import Distribution


def merged(values):
    """Reads the values as a history holds them: in a column for each kind."""
    kinds = ((float, pl.Float64), (str, pl.String), (bool, pl.Boolean))
    return read_column(
        [pl.Series([each if type(each) is kind else None for each in values], dtype=dtype) for kind, dtype in kinds]
    )


@pytest.mark.parametrize(
    ("sent", "read"),
    [
        ([720.0, " 650 ", "n/a", None], [720.0, 650.0, None, None]),
        ([True, "Y", "no", 0.0, 1.0], [True, True, False, False, True]),
        ([1.0, 0.0, "Y"], [True, False, True]),
        ([1.0, 0.0, "1"], [1.0, 0.0, 1.0]),
        (["Own", "OWN ", "Own", "rent", " ", "none"], ["Own", "Own", "Own", "rent", None, "none"]),
        ([3.0, "10+", "< 1", "3"], ["3", "10+", "< 1", "3"]),
        (["02134", "10001"], ["02134", "10001"]),
        ([None, None], [None, None]),
    ],
)
def test_a_column_is_read_as_the_kind_that_fits_its_values(sent, read):
    values = merged(sent).values.to_list()
    assert values == read
    assert list(map(type, values)) == list(map(type, read))


def test_a_quantity_stays_a_number_among_words_which_are_counted():
    column = merged([*map(float, range(80)), *["refused"] * 20])
    assert column.kind == "number"
    assert column.unreadable == 20


def test_of_several_known_spellings_the_exact_one_wins_and_else_the_commonest():
    known = Categories(["OWN", "own", "36", "null"])
    found = [known.find(value) for value in ("own", "OWN", " Own", 36.0, "null", "", None, "boat")]
    assert found == ["own", "OWN", "OWN", "36", "null", None, None, None]


def test_names_that_differ_only_in_case_stay_apart_when_sent_exactly():
    reader = AttributeReader([("Income", number_or_none), ("income", number_or_none)])
    assert reader.read({"income": 1}) == [None, 1]
    assert reader.read({"INCOME": "2"}) == [2, None]
    assert reader.read({"INCOME": 2, "Income": 3}) == [3, None]
    assert reader.read({"INCOME": 2, "InCome": 3}) == reader.read({"InCome": 3, "INCOME": 2})


@pytest.mark.parametrize(
    ("trained", "value", "respelt", "unreadable"),
    [([*range(100)], 72, " 72 ", "7,2"), (["a", "b"] * 20, "b", "B ", "c"), ([True, False] * 20, True, "Y", "maybe")],
)
def test_a_distribution_bins_a_value_in_any_spelling(trained, value, respelt, unreadable):
    distribution = Distribution.of(pl.Series(trained))
    other, missing = len(distribution.shares) - 2, len(distribution.shares) - 1
    assert distribution.bin(respelt) == distribution.bin(value) < other
    assert distribution.bin(unreadable) == other
    assert distribution.bin(" ") == missing
