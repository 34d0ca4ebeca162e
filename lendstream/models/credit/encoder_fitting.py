"""Learns how to encode each column, and says which columns are of no use."""

import re
from collections.abc import Mapping

import numpy as np
import polars as pl
from scipy.special import ndtr, ndtri

from lendstream.events.values import as_category
from lendstream.history.columns import kind_of
from lendstream.models.credit import encoding_kernels as kernels
from lendstream.models.credit.input_encoder import Encoder, Input, split_column
from lendstream.models.reference import LEAST_CATEGORY_ROWS, common_values

_SAMPLE_ROWS = 100_000
_KNOT_LEVELS = ndtr(np.linspace(-kernels.LARGEST_SCORE, kernels.LARGEST_SCORE, 61))
_LEAST_ROWS_TO_TELL_IDS = 20
_ID_NAME = re.compile(r"(^|[^a-zA-Z])(?i:id|uuid|key|ref|ssn|phone)$|[a-z](Id|ID)$")

ID_LIKE = "id-like, as an identifier or a timestamp is"


def fit_encoder(table: pl.DataFrame, special: Mapping[str, list[float]] = {}) -> tuple[Encoder, dict[str, str]]:
    """Fits an encoder to a table in time order. Also returns why each column that it leaves out is of no use.

    `special` has the special codes of any columns of numbers.
    """
    sample = table.gather_every(1 + len(table) // _SAMPLE_ROWS)
    inputs, unused = [], {}
    for column in sample.iter_columns():
        (source, name), kind = split_column(column.name), kind_of(column.dtype)
        if codes := special.get(column.name, []) if kind == "number" else []:
            texts = [text for code in codes if (text := as_category(code)) and (column == code).any()]
            inputs.append(Input(source=source, name=name, kind="text", categories=[*texts], special=codes))
            column = Input(source=source, name=name, kind="number", special=codes).read(sample)
        present = column.filter(column.is_finite()) if kind == "number" else column.drop_nulls()
        if kind is None or present.is_empty():
            unused[column.name] = "always missing"
        elif source == "field" and kind == "number" and _is_serial(name, present):
            unused[column.name] = ID_LIKE
        elif kind == "number":
            knots, scores = normal_scores(present)
            inputs.append(Input(source=source, name=name, kind=kind, knots=knots, scores=scores, special=codes))
        elif _is_nearly_unique(present, 0.5):
            unused[column.name] = ID_LIKE
        elif categories := list(common_values(present, kernels.BINS - 1, LEAST_CATEGORY_ROWS)):
            inputs.append(Input(source=source, name=name, kind=kind, categories=categories))
        else:
            unused[column.name] = f"no value occurs {LEAST_CATEGORY_ROWS} times"
    inputs.sort(key=lambda item: item.source != "field")
    values = Encoder(inputs).values_of_table(sample) if inputs else np.empty((0, 0), np.float32)
    inputs = [item.model_copy(update={"terms": _terms(item, values[:, index])}) for index, item in enumerate(inputs)]
    unused |= {item.column: "constant" for item in inputs if not item.terms}
    inputs = [item for item in inputs if item.terms]
    used = {item.column for item in inputs}
    return Encoder(inputs), {column: cause for column, cause in unused.items() if column not in used}


def _is_nearly_unique(present: pl.Series, share: float) -> bool:
    return len(present) >= _LEAST_ROWS_TO_TELL_IDS and present.n_unique() > share * len(present)


def _is_serial(name: str, present: pl.Series) -> bool:
    """Whether a number is an id or a timestamp.

    Amounts are often all different too, so it must also be named as an id, follow time, or have no gaps.
    """
    if not _is_nearly_unique(present, 0.5):
        return False
    numbers = present.cast(pl.Float64).to_numpy()
    is_whole = bool((numbers == np.round(numbers)).all())
    is_gapless = (
        is_whole and numbers.max() < numbers.min() + 1.05 * present.n_unique() and _is_nearly_unique(present, 0.95)
    )
    follows_time = abs(np.corrcoef(present.rank().to_numpy(), np.arange(len(numbers)))[0, 1]) > 0.99
    return bool(follows_time or is_gapless or (is_whole and _ID_NAME.search(name)))


def normal_scores(present: pl.Series) -> tuple[list[float], list[float]]:
    numbers = np.sort(present.cast(pl.Float64).to_numpy().clip(-kernels.LARGEST_NUMBER, kernels.LARGEST_NUMBER))
    knots = np.unique(numbers[np.round(_KNOT_LEVELS * (len(numbers) - 1)).astype(np.intp)])
    ranks = (np.searchsorted(numbers, knots, "left") + np.searchsorted(numbers, knots, "right")) / (2 * len(numbers))
    return knots.tolist(), ndtri(ranks).clip(-kernels.LARGEST_SCORE, kernels.LARGEST_SCORE).tolist()


def _terms(item: Input, values: kernels.Floats) -> dict[int, float]:
    """The design columns that vary, and say something that the others do not."""
    present = values[~np.isnan(values)]
    if item.kind != "number":
        shapes = [kernels.EQUALS + code for code in range(len(item.categories))]
    else:
        bends = {kernels.HIGH_TAIL: 1, kernels.BEND: 0, kernels.LOW_TAIL: -1}
        inner = item.scores[1:-1]
        shapes = [
            kernels.LINE,
            *(shape for shape, at in bends.items() if inner and inner[0] < at + 0.5 and inner[-1] > at - 0.5),
        ]
    terms = {}
    for shape in [*shapes, kernels.MISSING]:
        rows = values if shape >= kernels.MISSING else present
        column = kernels.to_design(
            np.ascontiguousarray(rows[:, None]), np.zeros(1, np.intp), np.array([shape]), np.zeros(1, np.float32)
        )
        if column.min() < column.max():
            terms[shape] = float(column.mean(dtype=np.float64))
    return terms
