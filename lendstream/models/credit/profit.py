"""What approving an application is expected to lend, lose and earn. The report and `backtest` both use this."""

from dataclasses import dataclass

import polars as pl

from lendstream.config.profit import ProfitSettings
from lendstream.history.typed_columns import read_column
from lendstream.reports.tables import number, percent

PROFIT_HEADERS = "Approve up to p_default", "Approval rate", "Lent", "Expected loss", "Expected profit", ""
_APPROVAL_RATES = [tenths / 10 for tenths in range(1, 11)]

# Over a table with `amount`, `p_draw` and `p_default`. With no draw model, every approval is taken to be drawn.
LENT = pl.col("amount") * pl.col("p_draw").fill_null(1)


@dataclass(frozen=True)
class CutoffProfit:
    """The expected sums if every application up to this `p_default` were approved."""

    cutoff: float
    approval_rate: float
    lent: float
    loss: float
    profit: float
    is_best: bool

    def cells(self) -> list[str]:
        sums = (number(value, 0) for value in (self.lent, self.loss, self.profit))
        return [number(self.cutoff, 4), percent(self.approval_rate, 0), *sums, "highest" * self.is_best]


def expected_loss(settings: ProfitSettings) -> pl.Expr:
    return LENT * pl.col("p_default") * settings.loss_rate


def expected_profit(settings: ProfitSettings) -> pl.Expr:
    """Null without a margin."""
    return LENT * (1 - pl.col("p_default")) * pl.lit(settings.margin, pl.Float64) - expected_loss(settings)


def read_amounts(columns: list[pl.Series], count: int, settings: ProfitSettings) -> tuple[pl.Series, str]:
    """The amounts in a field's columns, with the median for a missing one, and a sentence on how sums are made."""
    amounts = read_column(columns, "number").values.cast(pl.Float64) if columns else pl.Series(dtype=pl.Float64)
    unit = f"each loan's `{settings.amount}`"
    if not amounts.count():
        amounts, unit = pl.repeat(1.0, count, eager=True), f"loans, as no application has a number `{settings.amount}`"
    earns = f", and another loan earns {percent(settings.margin)}" if settings.margin else ""
    text = f"Sums are of {unit}, times the chance of a draw. A default loses {percent(settings.loss_rate)}{earns}."
    return amounts.fill_null(amounts.median() or 0), text


def profit_by_cutoff(applications: pl.DataFrame, settings: ProfitSettings) -> list[CutoffProfit]:
    """At each tenth of the applications, and at the cut-off with the highest profit. Empty without a margin."""
    scored = applications.drop_nulls("p_default").sort("p_default")
    if settings.margin is None or scored.is_empty():
        return []
    totals = scored.select(
        cutoff="p_default",
        approval_rate=pl.int_range(1, pl.len() + 1) / len(scored),
        lent=LENT.cum_sum(),
        loss=expected_loss(settings).cum_sum(),
        profit=expected_profit(settings).cum_sum(),
    ).unique("cutoff", keep="last", maintain_order=True)
    best = totals["profit"].arg_max() or 0
    places = {min(totals["approval_rate"].search_sorted(rate - 1e-9), len(totals) - 1) for rate in _APPROVAL_RATES}
    # Approving nobody earns nothing, which beats a loss.
    is_worthwhile = totals["profit"][best] > 0
    return [
        CutoffProfit(**totals.row(at, named=True), is_best=is_worthwhile and at == best)
        for at in sorted({*places, best})
    ]
