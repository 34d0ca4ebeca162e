"""The report's sections on expected profit, and on what the random cell measured."""

from collections.abc import Mapping

import numpy as np
import polars as pl

from lendstream.config.profit import ProfitSettings
from lendstream.events.values import fold
from lendstream.models.credit.encoding_kernels import Doubles
from lendstream.models.credit.explored import effective_count
from lendstream.models.credit.profit import PROFIT_HEADERS, profit_by_cutoff, read_amounts
from lendstream.models.credit.sample import Correction, Sample
from lendstream.models.credit.training_set import TrainingSet
from lendstream.reports import Section, charts, tables
from lendstream.reports.tables import percent, ranged_percent
from lendstream.stats import rate_estimate


def profit_sections(dataset: TrainingSet, scores: Mapping[str, Doubles], settings: ProfitSettings) -> list[Section]:
    """None without a margin. `scores` are the shipped model's, for the dataset's applications."""
    columns = [column for name, column in dataset.fields.items() if fold(name) == fold(settings.amount)]
    amounts, note = read_amounts(columns, len(dataset), settings)
    p_draw = scores.get("p_draw", np.ones(len(dataset)))
    table = pl.DataFrame({"amount": amounts, "p_draw": p_draw, "p_default": scores["p_default"]})
    if not (rows := profit_by_cutoff(table, settings)):
        return []
    text = (
        f"On {len(dataset):,} past applications, rejects included, as the shipped model scores them. {note} Only "
        "defaults within the model's horizon count, so put later ones into `loss_rate`."
    )
    curve = [row.approval_rate for row in rows], [row.profit for row in rows]
    chart = charts.line("Profit against approval rate", {"": curve}, "Approval rate", "Expected profit", x_percent=True)
    return [Section("Expected profit", [text, tables.table(PROFIT_HEADERS, [row.cells() for row in rows]), chart])]


def explored_sections(sample: Sample, correction: Correction | None) -> list[Section]:
    """None until a loan of the random cell is old enough to tell."""
    if (explored := sample.explored) is None or correction is None:
        return []
    measured, count = np.average(explored.defaults, weights=explored.weights), round(effective_count(explored.weights))
    estimate = rate_estimate(np.arange(count) < round(measured * count))._replace(value=measured)
    text = (
        f"The random cell made {len(explored.rows):,} loans that are old enough to tell. Each is weighted by one over "
        f"its chance of being drawn, so they stand for {explored.weights.sum():,.0f} loans to applicants who were "
        "declined for their score. The model was fitted without them, and then its log-odds were stretched towards "
        "what they show: the more loans, the further. Above the cell's `below`, its risks are still extrapolated."
    )
    rates = [ranged_percent(estimate), percent(correction.predicted), percent(correction.corrected)]
    headers = ["Measured default rate", "Predicted without them", "Predicted by the shipped model"]
    return [Section("Risk on rejects, measured", [text, tables.table(headers, [rates])])]
