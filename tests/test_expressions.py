import random

import polars as pl
import pytest

from lendstream.expressions import Evaluator, Expression, ExpressionError, names_in, parse

TYPES = {"amount": pl.Float64(), "Income": pl.Float64(), "channel": pl.String(), "owner": pl.Boolean()}


def result(sql, **row):
    ((value,),) = Evaluator([Expression(sql, TYPES)]).on_rows([row])
    return value


@pytest.mark.parametrize(
    ("sql", "expected"),
    [
        ("LEAST(amount, 3 * income)", None),
        ("GREATEST(amount, income) > 1", None),
        ("CASE WHEN income < 10 THEN 0 ELSE 1 END", None),
        ("CASE income WHEN 10 THEN 0 ELSE 1 END", None),
        ("IF(income < 10, 0, 1)", None),
        ("CONCAT('x', CAST(income AS VARCHAR))", None),
        ("amount / 0 > 1", None),
        ("0 / (amount - 500) > 1", None),
        ("SQRT(-amount) > 1", None),
        ("CAST(channel AS INT) > 1", None),
        ("channel::int > 1", None),
        ("channel = 'web' AND income < 10", None),
        ("channel = 'partner' AND LEAST(amount, income) < 10", False),
        ("CASE WHEN amount > 1 THEN 7 WHEN income > 1 THEN 8 END", 7),
        ("LEAST(amount, COALESCE(income, 20))", 20),
        ("CASE WHEN income IS NULL THEN 0 ELSE income END", 0),
    ],
)
def test_an_unknown_value_gives_an_unknown_result_unless_it_is_handled(sql, expected):
    assert result(sql, amount=500, channel="web") == expected


@pytest.mark.parametrize(
    "sql", ["channel = 'Web'", "CHANNEL IN ('WEB', 'app')", "channel LIKE 'W%'", "UPPER(channel) = 'WEB'"]
)
def test_text_and_names_match_in_any_case(sql):
    assert result(sql, channel="web") is True


@pytest.mark.parametrize(
    "sql", ["1 < amount AND amount < 9", "IF(amount > 1, 1, 0) > 0", "0 < CASE WHEN amount > 1 THEN 1 END"]
)
def test_separate_comparisons_are_no_chain(sql):
    assert result(sql, amount=5) is True


@pytest.mark.parametrize(
    ("sql", "expected"),
    [
        ("AMOUNT < 5 OR (7.5 <= amount)", [5, 7.5]),
        ("amount BETWEEN 1 AND 5", [1, 5]),
        ("amount BETWEEN 0 AND 5 / 100", [0]),
        ("100 * amount < 5 OR amount < 5 / 100 OR income > 3", []),
    ],
)
def test_it_says_which_numbers_a_name_is_compared_with(sql, expected):
    assert Expression(sql, TYPES).thresholds["amount"] == expected


def test_a_result_keeps_its_spelling():
    assert result("CASE WHEN channel = 'a' THEN 'A' ELSE 'Sub-prime' END", channel="a") == "A"
    assert result("'Prime'") == "Prime"
    assert result("0.12") == 0.12


def test_it_says_what_it_reads():
    expression = Expression("amount / INCOME > 4 AND channel NOT IN ('Web', 'app') OR amount > 9", TYPES)

    assert expression.names == ("amount", "Income", "channel")
    assert expression.compared == {"channel": ["Web", "app"]}
    assert names_in('"loan amount" / x + x') == ["loan amount", "x"]


@pytest.mark.parametrize(
    ("sql", "message"),
    [
        ("incme > 3", "Did you mean 'Income'"),
        ("zzz > 3", "Expected one of: Income, amount, channel, owner"),
        ("channel > 3", "channel is text"),
        ("amount + 1", "expected true or false, but it gives a number"),
        ("amount > 1 owner", "operator missing"),
        ("amount > AVG(amount)", "other rows"),
        ("COUNT(*) > 1", "other rows"),
        ("COLUMNS('a')", "name each column"),
        ("channel = 'web", "not closed"),
        ("1 < amount < 2", "cannot be chained"),
        ("owner AND (9 >= LEAST(amount, 3) + 1 > 2)", "cannot be chained"),
        ("amount = NULL", "Write IS NULL"),
        ("amount >", "not valid SQL"),
        ("(" * 500 + "owner" + ")" * 500, "nested"),
        ("amount" + " + 1" * 5000, "too long"),
        ("LEAST(1, " * 19 + "amount" + ")" * 19, "too long"),
    ],
    ids=lambda text: text[:25],
)
def test_a_mistake_is_named(sql, message):
    with pytest.raises(ExpressionError, match=message):
        Expression(sql, TYPES, pl.Boolean())


@pytest.mark.parametrize("start", ["SELECT a", "/* ' */ select a", ""])
def test_no_file_is_read(start, tmp_path):
    (path := tmp_path / "a.csv").write_text("a\n1\n")

    with pytest.raises(ExpressionError, match="could read a file"):
        parse(f"a IN ({start} FROM read_csv('{path}'))")


@pytest.mark.parametrize("sql", ["NOW ()", "current_date", "RANDOM() < 0.5"])
def test_no_clock_is_read(sql):
    with pytest.raises(ExpressionError, match="changes from run to run"):
        parse(sql)


def test_those_words_may_be_text_or_names():
    assert names_in("action = 'select plan' AND now > current_balance") == ["action", "now", "current_balance"]


def test_no_result_depends_on_the_batch():
    draw = random.Random(0)
    rows = [
        {"amount": draw.random() * 1e4, "Income": draw.randint(1, 9), "channel": draw.choice(["1", "x"])}
        for _ in range(40)
    ]
    sources = ["amount / 12", "POW(1.01, income)", "POW(amount, 3)", "channel::int", "amount / IF(income > 4, 3, 7)"]
    evaluator = Evaluator([Expression(sql, TYPES) for sql in sources])

    together = evaluator.on_rows(rows)

    assert together == [evaluator.on_rows([row])[0] for row in rows]
    assert [results[0] for results in together] == [row["amount"] / 12 for row in rows]


def test_any_text_is_refused_or_can_be_evaluated():
    draw = random.Random(0)
    samples = [
        "CASE WHEN amount / - income > 0.5 THEN LEAST ( amount , 3 ) ELSE POW ( 2 , income ) END",
        "IF ( channel IN ( 'a' , 'B' ) , 'X' , CONCAT ( channel , 'y' ) )",
        "CASE channel WHEN 'a' THEN CAST ( owner AS INT ) END % 2 IS NULL",
    ]
    words = [*" ".join(samples).split(), "'", "--", "[", "]", ".", "*", "END", "::"]
    accepted = 0
    for _ in range(1500):
        tokens = draw.choice(samples).split()
        at = draw.randrange(len(tokens))
        tokens[at : at + draw.randrange(3)] = draw.choices(words, k=draw.randrange(3))
        try:
            evaluator = Evaluator([Expression(" ".join(tokens), TYPES)])
        except ExpressionError:
            continue
        accepted += 1
        assert len(evaluator.on_rows([{"amount": 1, "Income": 0, "channel": "a", "owner": True}, {}])) == 2
    assert accepted > 100
