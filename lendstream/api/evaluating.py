"""Measures a bundle's credit model on applications that it was not trained on."""

from dataclasses import dataclass

import polars as pl

from lendstream.api.arguments import HistoryLike, PathLike, TimeLike, as_history, as_time_ms
from lendstream.config import Config
from lendstream.display import Report
from lendstream.errors import UserError
from lendstream.models.bundle import Bundle, as_bundle
from lendstream.models.credit.training_table import read_training_table
from lendstream.reports import Section, render_report, tables
from lendstream.stats import Estimate, auc_estimate, brier, ks
from lendstream.times import NEVER, format_time


@dataclass(frozen=True)
class Performance:
    """How well a bundle's scores foretold what happened."""

    bundle: str
    since: str
    targets: pl.DataFrame
    """A row for each target that has labels. `auc_low` and `auc_high` are the AUC's 95% interval."""

    @property
    def auc(self) -> Estimate:
        """The AUC of the last of `targets`: the longest default target, if one has labels."""
        return Estimate(*self.targets.select("auc", "auc_low", "auc_high").row(-1))

    @property
    def report(self) -> Report:
        headers = ["Target", "Labelled", "Positive", "AUC", "95% from", "to", "KS", "Brier", "Predicted", "Observed"]
        caveat = "Draw and default labels exist only for past approvals, so they say nothing about the rejected."
        section = Section("Performance", [tables.table(headers, self.targets.rows()), caveat])
        return Report(
            render_report("Evaluation", [section], f"Bundle {self.bundle}, on applications from {self.since}")
        )

    def _repr_html_(self) -> str:
        return self.report._repr_html_()


def evaluate(bundle: Bundle | PathLike, history: HistoryLike, *, since: TimeLike | None = None) -> Performance:
    """Scores the applications that came after the bundle's training history, and compares with their labels.

    `since` starts later, as comparing two bundles on the same applications may need. It cannot start earlier.

    >>> performance = ls.evaluate("earlier", "history")
    >>> performance.targets["target"].to_list()
    ['credit', ..., 'mob6']
    >>> performance.auc.low < performance.auc.value < performance.auc.high
    True
    """
    model = as_bundle(bundle)
    trained_until_ms = model.trained_until_ms or -NEVER
    since_ms = trained_until_ms if since is None else as_time_ms(since)
    if since_ms < trained_until_ms:
        raise UserError(
            f"bundle {model.version} was trained on history up to {format_time(trained_until_ms)}, so earlier "
            "applications would flatter it. Give a later `since`, or train with an earlier `until`."
        )
    events = as_history(history).with_missing(model.missing)
    table = read_training_table(events, Config(labels=model.labels), model.features, check=False)
    table = table.filter(pl.col("time").dt.epoch("ms") >= since_ms)
    scores = model.score(table)
    targets = [name for name in (model.credit.targets if model.credit else ()) if table[name].count()]
    if not targets:
        raise UserError(
            f"no application from {format_time(since_ms)} on has a label yet, and bundle {model.version} was trained "
            "on the history before that. Give a longer history, or train with `until` to keep some of it back."
        )
    rows = [_figures(name, table[name], scores[f"p_{name}"]) for name in targets]
    return Performance(model.version, format_time(since_ms), pl.DataFrame(rows))


def _figures(target: str, outcomes: pl.Series, scores: pl.Series) -> dict[str, object]:
    labels, risks = outcomes.drop_nulls().cast(pl.Float64).to_numpy(), scores.filter(outcomes.is_not_null()).to_numpy()
    ranking = auc_estimate(labels, risks)
    return {
        "target": target,
        "labelled": len(labels),
        "positive": int(labels.sum()),
        "auc": ranking.value,
        "auc_low": float(ranking.low),
        "auc_high": float(ranking.high),
        "ks": ks(labels, risks),
        "brier": brier(labels, risks),
        "predicted": float(risks.mean()),
        "observed": float(labels.mean()),
    }
