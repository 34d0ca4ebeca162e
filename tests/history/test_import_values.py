import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from lendstream.errors import UserError
from lendstream.history.mapping.timestamps import DATE_ORDERS, read_date

UTC, PRAGUE = 'time_zone = "UTC"', 'time_zone = "Europe/Prague"'


@pytest.fixture(scope="module")
def read(imported):
    def read(values, setting="", time='"value"', attribute="", separator=";"):
        mapping = f"""
        [tables.t]
        file = "t.csv"
        {setting}
        [applications]
        table = "t"
        application_id = "id"
        time = {time}
        {attribute}
        """
        text = f"id{separator}value\n" + "".join(f'{at}{separator}"{value}"\n' for at, value in enumerate(values))
        return imported(mapping, {"t.csv": text}).table("applications").sort("application_id")

    return read


@pytest.fixture(scope="module")
def read_as(read):
    def read_as(kind, values, setting="", separator=";"):
        table = read(values, setting, "{ value = 2024-01-01T00:00:00Z }", f'attributes.value = "{kind}"', separator)
        return [row["value"] for row in table["attributes"]]

    return read_as


def test_spellings_of_one_day(read):
    days = ["2024-01-05", "2024/1/5", "20240105", "5 Jan 2024", "January 5th, 2024", "05JAN2024", "Fri, 05-Jan-24"]
    assert set(read(days, UTC)["time"]) == {"2024-01-05 00:00:00"}


def test_spellings_of_one_moment(read):
    moments = [
        "2024-01-05T12:30:00Z",
        "2024-01-05 13:30",
        "2024-01-05 1:30:00 PM",
        "2024-01-05T18:00:00.000+0530",
        "2024-01-05 07:30:00-05",
        "5 Jan 2024 12:30:00 GMT",
    ]
    assert set(read(moments, PRAGUE)["time"]) == {"2024-01-05 12:30:00"}


@pytest.mark.parametrize(
    ("values", "setting", "time", "first"),
    [
        (["01/02/2024", "13/02/2024"], UTC, '"value"', "2024-02-01 00:00:00"),
        (["01/02/2024", "02/13/2024"], UTC, '"value"', "2024-01-02 00:00:00"),
        (["1/2/24 12:05 am"], UTC + '\ndate_order = "mdy"', '"value"', "2024-01-02 00:05:00"),
        (["Dec-2011"], UTC, '"value"', "2011-12-01 00:00:00"),
        (["1704457800123"], "", '"value"', "2024-01-05 12:30:00.123"),
        (["1704457800123000"], "", '"value"', "2024-01-05 12:30:00.123"),
        (["1704457800123000000"], "", '{ column = "value", format = "epoch_ns" }', "2024-01-05 12:30:00.123"),
        (["1704457800", "1000"], "", '{ column = "value", format = "epoch_ms" }', "1970-01-20 17:27:37.800"),
        (["1704457800"], "", '"value"', "2024-01-05 12:30:00"),
        (["2024-01-05T12:30:00.9999Z"], "", '"value"', "2024-01-05 12:30:00.999"),
        (["45296,5"], UTC, '{ column = "value", format = "excel" }', "2024-01-05 12:00:00"),
        (["930705"], UTC, '{ column = "value", format = "%y%m%d" }', "1993-07-05 00:00:00"),
        (["2024-10-27 02:30"], PRAGUE + '\nclock_change = "earlier"', '"value"', "2024-10-27 00:30:00"),
        (["2024-10-27 02:30"], PRAGUE + '\nclock_change = "later"', '"value"', "2024-10-27 01:30:00"),
        (["2024-03-31 02:30"], PRAGUE + '\nclock_change = "later"', '"value"', "2024-03-31 01:30:00"),
        (["2024-01-31"], PRAGUE, '{ column = "value", plus = 3, unit = "months" }', "2024-04-29 22:00:00"),
        (["1,5"], UTC, '{ value = 2024-01-05, plus = "value", unit = "hours" }', "2024-01-05 01:30:00"),
    ],
)
def test_times(read, values, setting, time, first):
    assert read(values, setting, time)["time"][0] == first


@pytest.mark.parametrize(
    ("values", "setting", "message"),
    [
        (["01/01/2024", "01/02/2024"], UTC, "row 3.*2024-02-01 or 2024-01-02.*`date_order`"),
        (["13/05/24"], UTC, "`date_order`"),
        (["13/02/2024", "14/02/2024", "02/15/2024"], UTC, "row 4.*'02/15/2024'"),
        (["02/13/2024"], UTC + '\ndate_order = "dmy"', "expected a date"),
        (["2024-01-05T10:00:00Z", "2024-01-05 10:00"], "", "row 3.*`time_zone`"),
        (["2024-10-27 02:30"], PRAGUE, "`clock_change`"),
        (["2024-03-31 02:30"], PRAGUE, "`clock_change`"),
        (["2024-02-30"], UTC, "expected a date"),
        (["2024-01-05 10:00 EST"], UTC, "expected a date"),
        (["2024-01-05 13:00 pm"], UTC, "expected a date"),
        (["45296"], UTC, '"excel"'),
        (["2999-01-01"], UTC, "between 1900 and now"),
        ([""], UTC, "a value for time"),
    ],
)
def test_doubtful_times(read, values, setting, message):
    with pytest.raises(UserError, match=message):
        read(values, setting)


@pytest.mark.parametrize(("value", "spelling"), [("05/01/24", "%d/%m/%Y"), ("9e9", "excel")])
def test_a_wrong_format_is_refused(read, value, spelling):
    with pytest.raises(UserError, match="between 1900 and now"):
        read([value], PRAGUE, f'{{ column = "value", format = "{spelling}" }}')


@pytest.mark.parametrize(
    ("value", "stated", "true"),
    [("1704457800", "ms", "s"), ("1704457800123", "s", "ms"), ("1704457800123456", "ms", "us")],
)
def test_an_epoch_time_in_another_unit_is_refused(read, value, stated, true):
    with pytest.raises(UserError, match=f'set format = "epoch_{true}"'):
        read([value], "", f'{{ column = "value", format = "epoch_{stated}" }}')


@given(st.dates().filter(lambda day: day.year >= 1000), st.sampled_from("./- "), st.sampled_from(["dmy", "mdy"]))
def test_any_day_in_a_stated_order(day, mark, order):
    spelt = mark.join(str({"d": day.day, "m": day.month, "y": day.year}[part]) for part in order)
    assert read_date(spelt, order) == (day.toordinal() - 719_163) * 86_400_000


@settings(max_examples=200)
@given(st.text("0123 /-.janT٣²", max_size=12), st.sampled_from(DATE_ORDERS))
def test_any_text_is_a_whole_day_or_nothing(text, order):
    assert (read_date(text, order) or 0) % 86_400_000 == 0


@pytest.mark.parametrize(
    ("values", "setting", "expected"),
    [
        (["1,234", "0,5", "1 000", "\N{MINUS SIGN}2e2", "n/a"], "", [1.234, 0.5, 1000, -200, None]),
        (["1,234", "0.5", "12,34,567", "1'000.5"], "", [1234, 0.5, 1234567, 1000.5]),
        (["1.234", "1.234.567"], "", [1234, 1234567]),
        (["1.234"], 'decimal = "."', [1.234]),
        (["($12.50)", "+ £1,100.00", "- £3", "$(4)", "5.5-"], 'strip = ["$", "£"]', [-12.5, 1100, -3, -4, -5.5]),
        (["1.234"], 'decimal = ","', [1234]),
    ],
)
def test_numbers(read_as, values, setting, expected):
    assert read_as("number", values, setting) == expected


def test_a_point_is_decimal_in_a_comma_separated_file(read_as):
    assert read_as("number", ["1.234"], separator=",") == [1.234]


@pytest.mark.parametrize(
    "values", [["5", "1.234"], ["5", "1,234"], ["1.5", "1,5"], ["5", "12%"], ["5", "1e999"], ["5", "(-1)"]]
)
def test_doubtful_numbers(read_as, values):
    with pytest.raises(UserError, match=r'row 3, column "value".*`decimal`'):
        read_as("number", values)


def test_a_decimal_comma_never_applies_to_real_numbers(imported):
    mapping = """
    decimal = ","
    tables.t.file = "t.*"
    tables.t.derive.ratio = "1234.0 / 1000.0"
    [applications]
    table = "t"
    application_id = "id"
    time = { value = 2024-01-01T00:00:00Z }
    attributes = { amount = "number", ratio = "number" }
    """
    assert imported(mapping, {"t.csv": "id;amount\n1;0,5"}).rows("applications", "attributes") == [
        ({"amount": 0.5, "ratio": 1.234},)
    ]
    with pytest.raises(UserError, match="decimal"):
        imported(mapping, {"t.jsonl": '{"id": 1, "amount": 1.234}'})


def test_a_formula_sees_numbers_without_their_signs(read):
    setting = 'strip = "$"\nderive.twice = "2 * CAST(value AS DOUBLE)"'
    table = read(["$1,200.50", "($3)", "4"], setting, "{ value = 2024-01-01T00:00:00Z }", 'attributes.twice = "number"')
    assert [row["twice"] for row in table["attributes"]] == [2401, -6, 8]


def test_flags_and_texts(read_as):
    assert read_as("flag", ["Yes", "FALSE", "1.0", "", "none"]) == [True, False, True, None, None]
    assert read_as("text", ["NA", " 007 "]) == ["NA", "007"]
    with pytest.raises(UserError, match="'maybe'"):
        read_as("flag", ["maybe"])
