"""A table and a plot for each input: which way it moves risk, and what the loans did. Also a scorecard's table."""

import csv
from collections.abc import Iterator
from itertools import groupby
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from lendstream.config.credit import CreditSettings
from lendstream.models.credit.description import Description, Wording
from lendstream.models.credit.encoding_kernels import BINS, Floats
from lendstream.models.credit.input_encoder import Input
from lendstream.models.credit.recipes import Model
from lendstream.models.credit.training_set import TrainingSet
from lendstream.reports import Section, charts, tables
from lendstream.reports.page import Block, heading

_MOST_CHARTED, _BACKGROUND_ROWS = 20, 100
_EDGE_LEVELS = (0.05, 0.2, 0.4, 0.6, 0.8, 0.95, 0.99)
_MISSING, _OTHER = "missing", "any other"
_FACTS = {
    "network": "Weight of the MSIS ensemble",
    "linear": "Weight of the direct path from each input",
    "trees": "Weight of the boosted trees",
    "approval_slope": "Change in log-odds for one deviation of the old policy's margin",
}


class CardRow(NamedTuple):
    """One line of a scorecard. A number's line holds the values over `above`, up to and including `up_to`."""

    input: str
    above: float | None
    up_to: float | None
    value: str | None
    points: int


def inputs_section(
    model: Model, description: Description, dataset: TrainingSet, target: str, settings: CreditSettings
) -> Section:
    values, labels = model.encoder.values_of_table(dataset.inputs), dataset.target(target)
    background = values[:: 1 + len(values) // _BACKGROUND_ROWS]
    importance, parts = {}, {}
    for index, item in enumerate(description.inputs):
        if not item.affects_risk:
            continue
        bins = _bins(item, description.wordings[index], item.read(dataset.inputs).to_numpy(), values[:, index])
        trials = np.tile(background, (len(bins), 1))
        middles = [np.sort(values[rows, index])[rows.sum() // 2] for rows in bins.values()]
        trials[:, index] = np.repeat(middles, len(background))
        shares = np.array([rows.mean() for rows in bins.values()])
        points = description.scale.points(model.risk(trials).reshape(len(bins), -1).mean(axis=1, dtype=np.float64))
        points -= shares @ points
        name = f"{item.name}, special codes" if item.special and item.kind == "text" else item.name
        importance[name] = float(shares @ np.abs(points))
        shape = _shape_in_words(item, description.wordings[index], dataset, settings)
        parts[name] = [heading(name, shape), *_table_and_plot(name, bins, labels, points.tolist())]
    ranked = sorted(importance, key=lambda name: -importance[name])
    text = (
        "Each input's effect is in points against the average applicant, with the other inputs held as they are. "
        "Fewer points is riskier. The default rates are those of past loans, in which the inputs move together and "
        "the old policy chose, so they need not follow the effect. Importance is the mean size of the effect."
    )
    most = {name: importance[name] for name in ranked[:_MOST_CHARTED]}
    weights = tables.table(["Part of the model", "Value"], [[_FACTS[key], value] for key, value in model.facts.items()])
    overall: list[Block] = [charts.bars("Importance", most, digits=1, label="Points")] if most else []
    overall += [] if description.is_scorecard else [weights]
    return Section("Inputs", [text, *overall, *(block for name in ranked for block in parts[name])])


def _bins(item: Input, wording: Wording, raw: NDArray[np.generic], values: Floats) -> dict[str, NDArray[np.bool_]]:
    """The rows of each range or category that has any, by its name."""
    present = ~np.isnan(values)
    if item.kind != "number":
        names = [*map(wording.write, item.categories), _OTHER]
        bins = {name: values == code for code, name in enumerate(names)}
    else:
        numbers, bins = raw.astype(np.float64), {}
        edges = np.unique(np.quantile(numbers[present], _EDGE_LEVELS, method="lower")) if present.any() else np.empty(0)
        places = np.searchsorted(edges, numbers)
        for place in np.unique(places[present]):
            rows = present & (places == place)
            name = " to ".join(dict.fromkeys(map(wording.write, (numbers[rows].min(), numbers[rows].max()))))
            bins[name] = bins.get(name, False) | rows
    absent = _MISSING if not item.special else "none" if item.kind == "text" else "missing or special"
    return {name: rows for name, rows in (bins | {absent: ~present}).items() if rows.any()}


def _table_and_plot(name: str, bins: dict[str, NDArray[np.bool_]], labels: Floats, points: list[float]) -> list[Block]:
    rows: list[list[tables.Cell]] = []
    for (words, members), effect in zip(bins.items(), points, strict=True):
        known = labels[members & ~np.isnan(labels)]
        rate = tables.percent(known.mean() if len(known) else None)
        rows.append([words, tables.percent(members.mean()), len(known), rate, f"{effect:+.1f}"])
    table = tables.table(["Value", "Applicants", "Loans", "Default rate", "Points"], rows, half=True)
    return [table, charts.bars(f"Effect of {name}", dict(zip(bins, points, strict=True)), digits=1, label="Points")]


def _shape_in_words(item: Input, wording: Wording, dataset: TrainingSet, settings: CreditSettings) -> str:
    called = f'Reasons call it "{settings.reason_label(item.name) or wording.label}".'
    if not item.direction:
        return f"Each value has its own level. {called}"
    verbs = ("falls", "rises") if item.direction > 0 else ("rises", "falls")
    if item.turn is not None:
        turn = wording.write(float(np.interp(item.turn, item.scores, item.knots)))
        return f"Risk {verbs[0]} up to about {turn}, and then {verbs[1]}: the loans give strong evidence. {called}"
    origin = "as declared" if settings.direction(item.name) else "as learnt from the data"
    if item.column in dataset.implied:
        origin = "as follows from a declared direction"
    if item.column in dataset.ages:
        origin = "so that those of 62 and over cannot lose by their age"
    return f"Risk {verbs[1]} with it, and never {verbs[0]}, {origin}. {called}"


def card_rows(model: Model, description: Description) -> list[CardRow]:
    """The base points, and then each input's lines. An application's points are the base and one line of each."""
    assert model.curves is not None
    scale, inputs = description.scale, description.inputs
    points = np.round(-scale.per_log_odds * np.array(model.curves.tables)[:, :, -1]).astype(int)
    base = round(scale.points(model.curves.bases[-1]))
    lines = [CardRow("(base points)", None, None, None, base)]
    for _, its_places in groupby(range(len(inputs)), lambda index: inputs[index].column):
        *codes, index = places = list(its_places)
        if not points[places].any():
            continue
        # Special codes are an input of their own, which is missing wherever the number is not.
        own = points[index] + sum(points[each, BINS] for each in codes)
        lines += _lines(inputs[index], own.tolist())
        for each in codes:
            levels = (points[each] + points[index, BINS]).tolist()
            lines += [line for line in _lines(inputs[each], levels) if line.value not in (_MISSING, _OTHER)]
    return lines


def _lines(item: Input, points: list[int]) -> Iterator[CardRow]:
    if item.kind == "number":
        edges = [None, *item.knots[::2], None]
        for level, its_bins in groupby(range(len(edges) - 1), points.__getitem__):
            bins = list(its_bins)
            yield CardRow(item.name, edges[bins[0]], edges[bins[-1] + 1], None, level)
    else:
        names = [str(each).lower() if isinstance(each, bool) else each for each in item.categories]
        for name, level in zip([*names, _OTHER][: len(names) + (item.kind == "text")], points, strict=False):
            yield CardRow(item.name, None, None, name, level)
    yield CardRow(item.name, None, None, _MISSING, points[BINS])


def write_card(lines: list[CardRow], path: Path) -> None:
    with path.open("w", newline="", encoding="utf-8") as file:
        csv.writer(file).writerows([CardRow._fields, *(map(_as_cell, line) for line in lines)])


def _as_cell(value: object) -> object:
    """Keeps a spreadsheet from running a lender's text as a formula."""
    is_formula = isinstance(value, str) and value.startswith(tuple("=+-@\t\r")) and not value[1:].isdigit()
    return f"'{value}" if is_formula else value


def card_section(lines: list[CardRow], description: Description) -> Section:
    def words(line: CardRow) -> str:
        limits = (("over", line.above), ("up to", line.up_to))
        return line.value or ", ".join(f"{word} {edge:,.15g}" for word, edge in limits if edge is not None)

    scale = description.scale
    text = (
        "An application's points are the base points plus one line of each input, and `p_default` follows from them: "
        f"the odds are {scale.base_odds:g} good loans to one default at {scale.base:g} points, and double with each "
        f'{scale.to_double:g} more. "Up to" includes its limit. The bundle has this table as credit/scorecard.csv.'
    )
    rows: list[list[tables.Cell]] = [[line.input, words(line), line.points] for line in lines]
    return Section("Scorecard", [text, tables.table(["Input", "Value", "Points"], rows)])
