"""How well the scores rank, and whether their probabilities can be believed."""

from lendstream.models.credit.evaluation import RECIPE_TITLES, Evaluation
from lendstream.models.credit.report.findings import gain_over_xgboost
from lendstream.models.credit.report.writing import ranged, ranged_percent
from lendstream.reports import Section, charts, tables
from lendstream.stats import auc_estimate, brier, calibration, caught_shares, ks, rate_estimate


def ranking_section(evaluation: Evaluation) -> Section:
    rows: list[list[tables.Cell]] = []
    for target in evaluation.scores[evaluation.serving]:
        labels, scores = evaluation.judged(target=target)
        aucs = (ranged(auc_estimate(*evaluation.judged(recipe, target))) for recipe in RECIPE_TITLES)
        rows.append([target, len(labels), int(labels.sum()), *aucs, ks(labels, scores)])
    headers = ["Target", "Test rows", "Positive", *(f"{title} AUC" for title in RECIPE_TITLES.values()), "KS"]
    curves = {title: caught_shares(*evaluation.judged(recipe))[1:] for recipe, title in RECIPE_TITLES.items()}
    everyone, negatives, positives = caught_shares(*evaluation.judged())
    target = evaluation.target
    roc = charts.line(
        f"ROC curve, {target}",
        curves,
        "False positive rate",
        "True positive rate",
        x_percent=True,
        y_percent=True,
        diagonal=True,
    )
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


def calibration_section(evaluation: Evaluation) -> Section:
    curves = {}
    for recipe, title in RECIPE_TITLES.items():
        groups = calibration(*evaluation.judged(recipe))
        curves[title] = groups.predicted, groups.observed
    rows = []
    for target in evaluation.scores[evaluation.serving]:
        labels, scores = evaluation.judged(target=target)
        if len(labels):
            error = tables.number(brier(labels, scores), 4)
            rows.append([target, tables.percent(scores.mean()), ranged_percent(rate_estimate(labels)), error])
    chart = charts.line(
        f"Calibration, {evaluation.target}, in bands of equal size",
        curves,
        "Mean prediction",
        "Observed rate",
        x_percent=True,
        y_percent=True,
        diagonal=True,
        y_includes=[0],
    )
    return Section("Calibration", [tables.table(["Target", "Mean prediction", "Observed", "Brier score"], rows), chart])
