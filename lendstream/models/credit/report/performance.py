"""How well the scores rank, whether their probabilities can be believed, and whether both hold over time."""

from collections.abc import Mapping

import numpy as np
from markupsafe import Markup

from lendstream.models.credit.benchmark import Benchmark
from lendstream.models.credit.encoding_kernels import Doubles
from lendstream.models.credit.evaluation import Evaluation
from lendstream.models.credit.report.overview import gain_over_xgboost
from lendstream.models.credit.training_set import TrainingSet
from lendstream.reports import Section, charts, tables
from lendstream.reports.tables import day, ranged, ranged_percent
from lendstream.stats import Numbers, auc, auc_estimate, brier, calibration, caught_shares, ks, psi, rate_estimate

_MOST_PERIODS, _LEAST_PERIOD_ROWS = 12, 200


def ranking_section(evaluation: Evaluation) -> Section:
    rows: list[list[tables.Cell]] = []
    for target in evaluation.scores[evaluation.serving]:
        labels, scores = evaluation.labelled(target=target)
        aucs = (ranged(auc_estimate(*evaluation.labelled(recipe, target))) for recipe in evaluation.titles)
        rows.append([evaluation.tested.title(target), len(labels), int(labels.sum()), *aucs, ks(labels, scores)])
    headers = ["Target", "Test rows", "Positive", *(f"{title} AUC" for title in evaluation.titles.values()), "KS"]
    curves = {}
    for recipe, title in evaluation.titles.items():
        _, negatives, positives = caught_shares(*evaluation.labelled(recipe))
        curves[title] = negatives, positives
    everyone, negatives, positives = caught_shares(*evaluation.labelled())
    target = evaluation.tested.title(evaluation.target)
    roc = _roc(f"ROC curve, {target}", curves)
    separation = charts.line(
        f"KS chart, {target}",
        {"Positives": (everyone, positives), "Negatives": (everyone, negatives)},
        "Share of rows, highest score first",
        "Share reached",
        x_percent=True,
        y_percent=True,
    )
    comparison = (
        f"On {target}, the AUC of MSIS less that of XGBoost is {ranged(gain_over_xgboost(evaluation))}. Default is "
        "seen only for drawn loans, which the old policy had already sorted, so its AUC is usually lower here than "
        "among all applicants."
    )
    return Section("Ranking", [tables.table(headers, rows), comparison, roc, separation])


def benchmark_section(evaluation: Evaluation, benchmark: Benchmark) -> Section:
    labels, risk = evaluation.labels(), evaluation.risk
    rows = ~np.isnan(labels + benchmark.risk)
    labels, scores = labels[rows], {"This model": risk[rows], benchmark.name: benchmark.risk[rows]}
    gain = auc_estimate(labels, risk[rows], less=benchmark.risk[rows])
    text = (
        f"On the {len(labels):,} test loans that have {benchmark.name}, with {int(labels.sum()):,} defaults. A higher "
        f"{benchmark.name} is read as {'safer' if benchmark.higher_is_safer else 'riskier'}. The model's AUC less "
        f"that of {benchmark.name} is {ranged(gain)}. If these loans were approved on {benchmark.name}, it has already "
        "removed those that it ranks worst, which flatters any other score."
    )
    if not 0 < labels.sum() < len(labels):
        return Section("Benchmark", [f"Too few test loans have a number for {benchmark.name} to compare with it."])
    table: list[list[tables.Cell]] = []
    for name, values in scores.items():
        safest = labels[np.argsort(values, kind="stable")]
        rates = (tables.percent(safest[: max(1, int(share * len(safest)))].mean()) for share in (0.5, 0.8))
        table.append([name, ranged(auc_estimate(labels, values)), ks(labels, values), *rates])
    headers = ["Score", "AUC", "KS", "Default rate of the safest 50%", "Of the safest 80%"]
    curves = {name: caught_shares(labels, values)[1:] for name, values in scores.items()}
    return Section(
        "Benchmark", [text, tables.table(headers, table), _roc(f"ROC curve, beside {benchmark.name}", curves)]
    )


def _roc(title: str, curves: Mapping[str, charts.Series]) -> Markup:
    axes = "False positive rate", "True positive rate"
    return charts.line(title, curves, *axes, x_percent=True, y_percent=True, diagonal=True)


def calibration_section(evaluation: Evaluation) -> Section:
    curves = {}
    for recipe, title in evaluation.titles.items():
        groups = calibration(*evaluation.labelled(recipe))
        curves[title] = groups.predicted, groups.observed
    rows = []
    for target in evaluation.scores[evaluation.serving]:
        labels, scores = evaluation.labelled(target=target)
        if len(labels):
            error = tables.number(brier(labels, scores), 4)
            observed = ranged_percent(rate_estimate(labels))
            rows.append([evaluation.tested.title(target), tables.percent(scores.mean()), observed, error])
    chart = charts.line(
        f"Calibration, {evaluation.tested.title(evaluation.target)}, in bands of equal size",
        curves,
        "Mean prediction",
        "Observed rate",
        x_percent=True,
        y_percent=True,
        diagonal=True,
        y_includes=[0],
    )
    return Section("Calibration", [tables.table(["Target", "Mean prediction", "Observed", "Brier score"], rows), chart])


def stability_section(dataset: TrainingSet, scores: Doubles, evaluation: Evaluation) -> Section:
    """Scores and outcomes by period. `scores` are the serving model's, for the rows of `dataset`."""
    target, title = evaluation.target, dataset.title(evaluation.target)
    labels, decisions, times = dataset.target(target), dataset.target("credit"), dataset.outcomes["time"]
    edges = np.unique(np.quantile(scores, np.arange(1, 10) / 10))
    overall = _counts(scores, edges)
    test_times, test_labels = evaluation.tested.outcomes["time"].to_numpy(), evaluation.labels()
    rows: list[list[tables.Cell]] = []
    predicted, observed = [], []
    for period in np.array_split(
        np.arange(len(dataset)), int(np.clip(len(dataset) // _LEAST_PERIOD_ROWS, 2, _MOST_PERIODS))
    ):
        start_ms, end_ms = times[int(period[0])], times[int(period[-1])]
        known = period[~np.isnan(labels[period])]
        tested = (test_times >= start_ms) & (test_times <= end_ms) & ~np.isnan(test_labels)
        predicted.append(scores[known].mean() if len(known) else np.nan)
        observed.append(rate_estimate(labels[known]).value)
        rows.append(
            [
                day(start_ms),
                tables.percent(rate_estimate(decisions[period][~np.isnan(decisions[period])]).value),
                tables.percent(scores[period].mean()),
                psi(_counts(scores[period], edges), overall).value,
                len(known),
                tables.percent(predicted[-1]),
                tables.percent(observed[-1]),
                auc(test_labels[tested], evaluation.risk[tested]),
            ]
        )
    headers = ["From", "Approved", "Mean score", "Score PSI", "Labelled", "Predicted", "Observed", "Test AUC"]
    text = (
        f"Periods with equal numbers of applications, scored for {title} by the model that serves. The population "
        "stability index (PSI) compares a period's scores with all; above 0.1 is usually read as a shift, and above "
        "0.25 as a large one. Only the AUC is from the test."
    )
    chart = charts.line(
        f"Predicted and observed {title}",
        {"Predicted": (range(len(rows)), predicted), "Observed": (range(len(rows)), observed)},
        "Period from",
        "Rate among the labelled",
        y_percent=True,
        y_includes=[0],
        x_names=[str(row[0]) for row in rows],
    )
    return Section("Stability over time", [text, tables.table(headers, rows), chart])


def _counts(scores: Doubles, edges: Doubles) -> Numbers:
    return np.bincount(np.searchsorted(edges, scores), minlength=len(edges) + 1)
