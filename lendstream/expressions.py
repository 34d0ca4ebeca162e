"""The one expression language, Polars SQL: for a mapping's `derive`, for features and for the policy.

`parse` gives plain Polars SQL that can read no file and no clock. An `Expression` is for deciding on applications.
It is checked against known names and types, sees one row at a time, and differs from plain SQL in two ways:

- An unknown value is never passed over. `LEAST`, `GREATEST`, `CONCAT`, `IF` and `CASE` are null if what they test is,
  and so is a division by zero or a cast that fails. Only `COALESCE`, `IS NULL` and their like, or an `AND` or `OR`
  that is settled anyway, make an answer out of a null.
- Names and text have no letter case. Text columns must be given in lower case, as `as_category` reads them.
"""

import re
from collections.abc import Iterator, Mapping, Sequence
from itertools import groupby, pairwise
from typing import NamedTuple

import numpy as np
import polars as pl
from polars.exceptions import PanicException, PolarsError

from lendstream.errors import UserError, suggest
from lendstream.events.values import Value, fold

# These keep parsing quick, and far from the parser's stack limit.
MAX_TOKENS = 5_000
MAX_DEPTH = 20
MAX_OPERATORS = 300

_ONE = "#one"
_TIMES_ONE = ("*", f'"{_ONE}"')
_TOKEN = re.compile(
    r"""(?P<skip>\s+|--[^\n]*|/\*.*?\*/)
    |(?P<token>[eE]'(?:[^'\\]|\\.|'')*'|'(?:[^']|'')*'|"(?:[^"]|"")*"|`[^`]*`
      |(?:\d+\.?\d*|\.\d+)(?:[eE][-+]?\d+)?|\w+
      |<=>|<=|>=|<>|!=|==|::|\|\||//|->>?|\^@|!?~~?\*?|[-+*/%=<>(),.\[\]&|^])
    |(?P<stray>.)""",
    re.VERBOSE | re.DOTALL,
)
_QUERY_STARTS = {"FROM", "WITH", "TABLE", "VALUES"}
_CLOCK_WORDS = {"CURRENT_DATE", "CURRENT_TIME", "CURRENT_TIMESTAMP", "LOCALTIME", "LOCALTIMESTAMP"}
_CHANGING_CALLS = {"NOW", "TODAY", "RANDOM", "RAND", "UUID"}
_SKIP_NULLS = {"LEAST", "GREATEST", "CONCAT", "CONCAT_WS"}
_CAN_GIVE_NAN = {"LN", "LOG", "LOG2", "LOG10", "LOG1P", "SQRT", "POW", "POWER", "MOD", "ASIN", "ACOS"}
_OPERATOR_WORDS = {"AND", "OR", "NOT", "IN", "WHEN", "THEN", "ELSE", "CASE", "BETWEEN", "LIKE", "ILIKE", "FROM"}
_EQUALITIES = {"=", "==", "<>", "!=", "NOT", "IN"}
_ORDERINGS = {"<", "<=", ">", ">="}
# What may stand on either side of a whole comparison.
_SEPARATORS = {"", ",", "AND", "OR", "NOT", "WHEN", "THEN", "ELSE"}
_NUMBER = re.compile(r"(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?")
_TYPE_NAMES = {pl.Float64(): "a number", pl.String(): "text", pl.Boolean(): "true or false"}


class ExpressionError(UserError):
    """The message says what is wrong with the expression. The caller adds where it stands."""


def parse(sql: str) -> pl.Expr:
    """Plain Polars SQL, unless it has a subquery, which could read a file, or reads the clock or a random number."""
    return _parse(_tokens(sql))


def names_in(sql: str) -> list[str]:
    """The names that an expression reads, as it spells them."""
    return list(dict.fromkeys(parse(sql).meta.root_names()))


class Expression:
    """An expression that is checked against the names that it may read. Build it once: that is the slow part.

    `types` gives each name as Float64, String, Boolean or Datetime. `expected` is the type that the result must be.
    """

    def __init__(self, sql: str, types: Mapping[str, pl.DataType], expected: pl.DataType | None = None) -> None:
        self.sql = sql
        written = _tokens(sql)
        plain = _parse(written)
        _check_one_result(plain)
        _check_comparisons(written)
        spellings = {name: _known_name(name, types) for name in plain.meta.root_names()}
        # What it reads, as `types` spells them.
        self.names = tuple(dict.fromkeys(spellings.values()))
        self.types = {name: types[name] for name in self.names}
        tokens = [_respelt(token, following, spellings) for token, following in pairwise([*written, ""])]
        # The texts that it compares each name with, as in `channel = 'web'` or `channel IN ('web', 'app')`.
        self.compared = {name: list(_compared_texts(name, tokens)) for name in self.names if types[name] == pl.String}
        # The numbers that it compares each name with, as in `amount < 500` or `amount BETWEEN 100 AND 500`.
        self.thresholds = {name: list(_thresholds(name, tokens)) for name in self.names}
        column = _parse(_null_safe(list(map(_lower_case, tokens)) if self.compared else tokens))
        self.type = self._checked_type(column, expected)
        self._column = _restore_case(column, tokens) if self.compared and self.type == pl.String else column
        if self.type == pl.Float64:
            self._column = pl.when((number := column.cast(pl.Float64)).is_finite()).then(number)

    def _checked_type(self, column: pl.Expr, expected: pl.DataType | None) -> pl.DataType:
        nulls = pl.DataFrame(schema=self.types).clear(1)
        try:
            if not is_per_row(column, self.types):
                raise ExpressionError("it reads other rows, as AVG or OVER do. For a figure over many, use a feature.")
            found = _evaluate([column.alias("#result")], nulls).dtypes[0]
        except (PolarsError, PanicException) as error:
            read = ", ".join(f"{name} is {_TYPE_NAMES.get(dtype, 'a time')}" for name, dtype in self.types.items())
            raise ExpressionError(
                f"the types do not fit: {_first_line(error)}. Here {read or 'nothing is read'}."
            ) from None
        found = pl.Float64() if found.is_numeric() else found
        if found not in _TYPE_NAMES or expected not in (None, found):
            wanted = _TYPE_NAMES[expected] if expected else "a number, text, or true or false"
            raise ExpressionError(f"expected {wanted}, but it gives {_TYPE_NAMES.get(found, found)}.")
        return found


class Evaluator:
    """Evaluates several expressions on a batch of rows at once."""

    def __init__(self, expressions: Sequence[Expression]) -> None:
        self.types = {name: dtype for expression in expressions for name, dtype in expression.types.items()}
        self._columns = [expression._column.alias(f"#{at}") for at, expression in enumerate(expressions)]

    def on_rows(self, rows: Sequence[Mapping[str, Value]]) -> list[tuple[Value, ...]]:
        """Each row's results, in the order of the expressions. A name that a row lacks is null."""
        if not rows or not self._columns:
            return [()] * len(rows)
        given = [pl.Series(name, [row.get(name) for row in rows], dtype) for name, dtype in self.types.items()]
        return self.on_frame(pl.DataFrame(given or None, height=len(rows))).rows()

    def on_frame(self, frame: pl.DataFrame) -> pl.DataFrame:
        """A column for each expression. One that fails on a row is null in that row."""
        try:
            return _evaluate(self._columns, frame)
        except (PolarsError, PanicException):
            return pl.DataFrame([_where_possible(column, frame) for column in self._columns])


def _evaluate(columns: Sequence[pl.Expr], frame: pl.DataFrame) -> pl.DataFrame:
    # Polars takes short cuts with a divisor or an exponent that is a single value, which change the last digit.
    # So a lone row is doubled, and `_ONE` makes a column of each constant: no result depends on the batch.
    rows = frame.vstack(frame) if frame.height == 1 else frame
    rows = rows.hstack([pl.Series(_ONE, np.ones(rows.height))])
    return rows.with_columns(columns).drop(rows.columns).head(frame.height)


def _where_possible(column: pl.Expr, frame: pl.DataFrame) -> pl.Series:
    try:
        return _evaluate([column], frame).to_series()
    except (PolarsError, PanicException):
        if (half := frame.height // 2) == 0:
            return _evaluate([column], frame.clear(1)).to_series().clear(1)
        return pl.concat([_where_possible(column, frame[:half]), _where_possible(column, frame[half:])])


def _tokens(sql: str) -> list[str]:
    tokens = []
    for match in _TOKEN.finditer(sql):
        if stray := match["stray"]:
            problem = "a quote that is not closed" if stray in "'\"`" else f"an unexpected {stray!r}"
            raise ExpressionError(f"found {problem} at character {match.start() + 1}.")
        if match["token"]:
            tokens.append(match["token"])
    depth = 0
    for word, following in pairwise([*map(str.upper, tokens), ""]):
        if word == "SELECT" or (word == "(" and following in _QUERY_STARTS):
            raise ExpressionError("an expression cannot hold a query, since that could read a file.")
        if word in _CLOCK_WORDS or (word in _CHANGING_CALLS and following == "("):
            raise ExpressionError(f"{word} changes from run to run. An expression reads no clock and no random number.")
        depth += (word in ("(", "CASE")) - (word in (")", "END"))
        if depth > MAX_DEPTH:
            raise ExpressionError(f"it is nested over {MAX_DEPTH} deep.")
    return tokens


def _parse(tokens: Sequence[str]) -> pl.Expr:
    """Polars is given the tokens, not the text, so that it cannot find in it anything that was not checked."""
    if len(tokens) > MAX_TOKENS or sum(map(_is_operator, tokens)) > MAX_OPERATORS:
        raise ExpressionError("it is too long. Split it, or use IN for a list of values.")
    try:
        return pl.sql_expr(" ".join(tokens))
    except (PolarsError, PanicException) as error:
        raise ExpressionError(f"not valid SQL: {_first_line(error)}.") from None


def _is_operator(token: str) -> bool:
    return token.upper() in _OPERATOR_WORDS or not re.match(r"""[\w'"`(),]|\.\d""", token)


def _first_line(error: BaseException) -> str:
    return str(error).partition("\n")[0].rstrip(".")[:300]


def _check_one_result(plain: pl.Expr) -> None:
    if not plain.meta.eq(plain.meta.undo_aliases()):
        raise ExpressionError(f"found {plain.meta.output_name()!r} after its end. Is an operator missing?")
    if plain.meta.has_multiple_outputs():
        raise ExpressionError("name each column that it reads.")


def _check_comparisons(tokens: Sequence[str]) -> None:
    """Refuses `1 < x < 2`, which Polars takes as `(1 < x) < 2` and so finds always true, and `x = NULL`."""
    has_ordering = [False]  # One for each open bracket or CASE.
    for word, following in pairwise([*map(str.upper, tokens), ""]):
        if word in ("=", "==", "<>", "!=") and following == "NULL":
            raise ExpressionError("a comparison with NULL is never true. Write IS NULL or IS NOT NULL.")
        if word in ("(", "CASE"):
            has_ordering.append(False)
        elif word in (")", "END") and len(has_ordering) > 1:
            has_ordering.pop()
        elif word in _SEPARATORS:
            has_ordering[-1] = False
        elif word in _ORDERINGS:
            if has_ordering[-1]:
                raise ExpressionError("comparisons cannot be chained. For `1 < x < 2`, write `1 < x AND x < 2`.")
            has_ordering[-1] = True


def is_per_row(column: pl.Expr, types: Mapping[str, pl.DataType]) -> bool:
    # Beside a column, a constant has a value for each row too.
    beside, schema = pl.struct(column.alias("result"), _ONE), pl.Schema({**types, _ONE: pl.Float64()})
    return beside.meta.is_row_separable(schema=schema) and beside.meta.is_length_preserving(schema=schema)


def _known_name(name: str, types: Mapping[str, pl.DataType]) -> str:
    known = name if name in types else next((each for each in types if fold(each) == fold(name)), None)
    if known is None:
        raise ExpressionError(f"nothing is named {name!r}. {suggest(name, types)} Text goes in single quotes.")
    return known


def _name_of(token: str) -> str:
    return token[1:-1].replace('""', '"') if token[0] in '"`' else token


def _text_of(token: str) -> str | None:
    return token[1:-1].replace("''", "'") if token.startswith("'") else None


def _respelt(token: str, following: str, spellings: Mapping[str, str]) -> str:
    name = _name_of(token)
    if following == "(" or spellings.get(name, name) == name:
        return token
    return '"' + spellings[name].replace('"', '""') + '"'


def _compared_texts(name: str, tokens: Sequence[str]) -> Iterator[str]:
    is_compared = False
    for token, following in pairwise(tokens):
        if _text_of(token) is None and token.upper() not in (*_EQUALITIES, "(", ","):
            is_compared = _name_of(token) == name and following.upper() in _EQUALITIES
        if is_compared and (text := _text_of(following)) is not None:
            yield text


def _thresholds(name: str, tokens: Sequence[str]) -> Iterator[float]:
    padded = ["", *tokens, "", "", ""]
    for at in range(len(tokens)):
        before, left, operator, right, after = padded[at : at + 5]
        if before.upper() not in (*_SEPARATORS, "(") or after.upper() not in (*_SEPARATORS, ")", "END"):
            continue
        if operator in _ORDERINGS and name in (_name_of(left), _name_of(right)):
            yield from map(float, filter(_NUMBER.fullmatch, (left, right)))
        elif operator.upper() == "BETWEEN" and _name_of(left) == name:
            upper, following = padded[at + 5 : at + 7]
            ends = (right, upper) if following.upper() in (*_SEPARATORS, ")", "END") else (right,)
            yield from map(float, filter(_NUMBER.fullmatch, ends))


def _lower_case(token: str) -> str:
    if token.upper() == "UPPER":
        return "LOWER"
    # The letter after a backslash is a class in a pattern: \D is not \d.
    return re.sub(r"(\\.)|[^\\]+", lambda part: part[1] or part[0].lower(), token) if token[0] == "'" else token


def _restore_case(column: pl.Expr, tokens: Sequence[str]) -> pl.Expr:
    """Gives a result the spelling that it has in the expression."""
    texts = [(before.upper() in ("THEN", "ELSE"), _text_of(token)) for before, token in pairwise(["", *tokens])]
    spellings = {text.lower(): text for _, text in sorted(each for each in texts if each[1]) if text}
    return column.replace(spellings) if spellings else column


class _Term(NamedTuple):
    """One token, or the whole of a call, a bracket or a CASE."""

    tokens: list[str]

    @property
    def word(self) -> str:
        return self.tokens[0].upper() if len(self.tokens) == 1 else ""


def _null_safe(tokens: Sequence[str]) -> list[str]:
    """Rewrites valid SQL so that it passes over no unknown value."""
    return _joined(_terms(iter(tokens), ""))


def _terms(tokens: Iterator[str], closer: str) -> list[_Term]:
    terms: list[_Term] = []
    for token in tokens:
        if token.upper() == closer:
            break
        if token == "(":
            is_call = bool(terms) and terms[-1].word.isidentifier() and terms[-1].word not in _OPERATOR_WORDS
            terms.append(_call(terms.pop().word if is_call else "", _terms(tokens, ")")))
        else:
            terms.append(_case(_terms(tokens, "END")) if token.upper() == "CASE" else _Term([token]))
        if len(terms[-1].tokens) > MAX_TOKENS:
            raise ExpressionError("it is too long. Split it, or nest it less deeply.")
    return terms


def _joined(terms: Sequence[_Term]) -> list[str]:
    tokens: list[str] = []
    divides = False
    for term in terms:
        is_divisor = divides and term.word not in ("+", "-")
        tokens += ["NULLIF", "(", *term.tokens, *_TIMES_ONE, ",", "0", ")"] if is_divisor else term.tokens
        divides = term.word in ("/", "//", "%") or (divides and not is_divisor)
    return tokens


def _call(function: str, inside: list[_Term]) -> _Term:
    call = [{"CAST": "TRY_CAST"}.get(function, function), "(", *_joined(inside), ")"][not function :]
    arguments = [_joined(list(part)) for comma, part in groupby(inside, lambda term: term.word == ",") if not comma]
    if function in _SKIP_NULLS or function == "IF":
        tested = arguments[:1] if function == "IF" else arguments
        checks = [token for argument in tested for token in _null_if_null(argument)]
        return _Term(["CASE", *checks, "ELSE", *call, "END"])
    if function in ("POW", "POWER"):
        call = [function, "(", *arguments[0], ",", "(", *arguments[1], ")", *_TIMES_ONE, ")"]
    if function in _CAN_GIVE_NAN:
        return _Term(["NULLIF", "(", *call, ",", "CAST", "(", "'NaN'", "AS", "DOUBLE", ")", ")"])
    return _Term(call)


def _case(inside: list[_Term]) -> _Term:
    starts = [at for at, term in enumerate(inside) if term.word in ("WHEN", "THEN", "ELSE")]
    if subject := _joined(inside[: starts[0]]):
        return _Term(["CASE", *_null_if_null(subject), "ELSE", "CASE", *_joined(inside), "END", "END"])
    tokens = ["CASE"]
    for start, end in pairwise([*starts, len(inside)]):
        word, body = inside[start].word, _joined(inside[start + 1 : end])
        tokens += [*(_null_if_null(body) if word == "WHEN" else ()), word, *body]
    return _Term([*tokens, "END"])


def _null_if_null(tested: list[str]) -> list[str]:
    return ["WHEN", "(", *tested, ")", "IS", "NULL", "THEN", "NULL"]
