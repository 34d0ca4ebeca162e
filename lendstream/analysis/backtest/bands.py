"""What each of the candidate's bands, cut-offs and knock-outs decides, and what those loans would lose and earn."""

from dataclasses import dataclass
from typing import get_args

import polars as pl

from lendstream.analysis.backtest.sides import APPLICATION, Side
from lendstream.config import Config
from lendstream.events.outputs import Decision
from lendstream.events.values import fold
from lendstream.history.columns import attribute_column, attributes_among
from lendstream.history.labels import standing_applications
from lendstream.history.reader import History
from lendstream.models.credit.profit import (
    LENT,
    CutoffProfit,
    expected_loss,
    expected_profit,
    profit_by_cutoff,
    read_amounts,
)


@dataclass(frozen=True)
class BandResult:
    """The applications that one band or other rule gave one decision."""

    band: str
    decision: str
    applications: int
    share: float
    # Loans that were really made and are old enough to tell, and the share of them that defaulted.
    known_loans: int
    default_rate: float | None
    predicted_rate: float | None
    # If all were approved, whatever the decision. Null with no default model; the profit also with no margin.
    lent: float | None
    expected_loss: float | None
    expected_profit: float | None


def band_results(
    history: History, candidate: Side, labels: pl.DataFrame, target: str, config: Config, notes: list[str]
) -> tuple[list[BandResult], list[CutoffProfit]]:
    """Only the applications in `labels` count."""
    settings = config.profit
    applications = standing_applications(history, [settings.amount]).collect()
    fields = [key for key in attributes_among(applications.columns) if fold(key.name) == fold(settings.amount)]
    amounts, note = read_amounts([applications[attribute_column(*key)] for key in fields], len(applications), settings)
    table = (
        labels.select(*APPLICATION, defaulted=pl.col(target) == 1)
        .join(candidate.scores, on=APPLICATION, maintain_order="left")
        .join(applications.select(*APPLICATION, amount=amounts), on=APPLICATION, maintain_order="left")
    )
    defaulted, has_model = pl.col("defaulted"), pl.col("p_default").count() > 0
    has_profit = has_model & (settings.margin is not None)
    groups = (
        table.drop_nulls("decision")
        .group_by(pl.col("rule").str.extract("^([^:]*)").alias("band"), "decision")
        .agg(
            applications=pl.len(),
            share=pl.len() / len(table),
            known_loans=defaulted.count(),
            default_rate=defaulted.mean(),
            predicted_rate=pl.mean("p_default"),
            lent=pl.when(has_model).then(LENT.sum()),
            expected_loss=pl.when(has_model).then(expected_loss(settings).sum()),
            expected_profit=pl.when(has_profit).then(expected_profit(settings).sum()),
        )
        .sort(pl.col("decision").cast(pl.Enum(get_args(Decision))), "predicted_rate", "band")
    )
    bands, cutoffs = [BandResult(**row) for row in groups.iter_rows(named=True)], profit_by_cutoff(table, settings)
    if cutoffs or any(band.lent is not None for band in bands):
        notes.append(note)
    return bands, cutoffs
