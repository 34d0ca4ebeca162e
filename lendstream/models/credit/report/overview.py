"""The top of the report: headline figures, warnings and labels. The warnings go to the terminal too."""

import math
from collections import defaultdict
from typing import Any

import polars as pl

from lendstream.config.credit import CreditSettings
from lendstream.history.labels import TARGETS
from lendstream.models.credit.description import APPROVAL, DEFAULT
from lendstream.models.credit.evaluation import Evaluation
from lendstream.models.credit.input_encoder import split_column
from lendstream.models.credit.input_selection import Selection
from lendstream.models.credit.sample import Sample
from lendstream.models.credit.training_set import TrainingSet
from lendstream.reports import Section, bullets, figures, tables, warning
from lendstream.reports.tables import day
from lendstream.stats import Estimate, auc, auc_estimate, ks

# A common rule of thumb for scorecards.
_ENOUGH_DEFAULTS = 500
_NOTABLE_AUC = 0.005

_MEANINGS = {
    "credit": "approved, of decided applications",
    "draw_30": "drawn in the short horizon, of approved",
    "draw_90": "drawn in the long horizon, of approved",
    "mob1": "overdue in instalment 1, of loans",
    "mob3": "overdue by instalment 3, of loans",
    "mob6": "overdue by instalment 6, of loans",
}


def gain_over_xgboost(evaluation: Evaluation) -> Estimate:
    return auc_estimate(*evaluation.labelled("msis"), less=evaluation.labelled("xgboost")[1])


def summarise(name: str, sample: Sample, evaluation: Evaluation) -> dict[str, Any]:
    labels, risk = evaluation.labelled()
    measured = {
        "auc": auc(labels, risk),
        "ks": ks(labels, risk),
        **{f"{recipe}_auc": auc(*evaluation.labelled(recipe)) for recipe in evaluation.scores},
        "default_rate": float(labels.mean()) if DEFAULT in sample.stages else math.nan,
    }
    return {
        "model": name,
        "target": evaluation.target,
        "applications": len(sample.values),
        "out_of_time": evaluation.is_out_of_time,
        **{key: None if math.isnan(value) else round(value, 4) for key, value in measured.items()},
    }


def model_warnings(sample: Sample, evaluation: Evaluation) -> list[str]:
    warnings = []
    if DEFAULT not in sample.stages:
        warnings.append("No default target was trained, so `p_default` is null and scores have no reasons.")
    elif (defaults := int((sample.target(evaluation.target) == 1).sum())) < _ENOUGH_DEFAULTS:
        warnings.append(
            f"Too few defaults to rely on: the history has {defaults:,} for {evaluation.target}, where "
            f"{_ENOUGH_DEFAULTS} are a usual minimum. Figures will move on new data, and rejects may look too safe."
        )
    if DEFAULT in sample.stages and APPROVAL not in sample.stages:
        warnings.append(
            "The history has no rejects to learn from, so nothing corrects for the old policy. "
            "The risk of applicants unlike past borrowers may be understated."
        )
    if not evaluation.is_out_of_time:
        warnings.append(
            "The latest quarter of the labels, or the rest, has too few of an outcome for a test out of time. "
            "The figures are cross-validated instead, which flatters them."
        )
    if not auc_estimate(*evaluation.labelled()).low > 0.5:
        warnings.append(f"The test does not show that the model ranks {evaluation.target} better than chance.")
    gain = gain_over_xgboost(evaluation)
    if evaluation.serving == "msis" and gain.value < -_NOTABLE_AUC:
        warnings.append(
            f"XGBoost alone looks better on the test, by {-gain.value:.3f} AUC, which is "
            f"{'more than chance explains' if gain.high < 0 else 'within chance'}. The test cannot see rejects. "
            'To serve XGBoost, set `model = "xgboost"` under [credit].'
        )
    return warnings


def omitted_by_cause(dataset: TrainingSet, selection: Selection) -> dict[str, str]:
    names = defaultdict(list)
    for column, cause in (dataset.withheld | selection.unused).items():
        names[cause].append(split_column(column)[1])
    return {cause: ", ".join(its_names) for cause, its_names in names.items()}


def omissions(dataset: TrainingSet, selection: Selection) -> list[str]:
    return [
        f"The credit model leaves out {names}: {cause}."
        for cause, names in omitted_by_cause(dataset, selection).items()
    ]


def leak_warnings(selection: Selection, settings: CreditSettings) -> list[str]:
    warnings = []
    for column, evidence in selection.leaks.items():
        name = split_column(column)[1]
        action = (
            "It is used, since `credit.allow_leaks` names it."
            if settings.allows_leak(name)
            else "It is left out. If it is known when an application is made, name it in `credit.allow_leaks`."
        )
        warnings.append(f"{name} is a suspected leak: {evidence}. {action}")
    return warnings


def overview_section(summary: dict[str, Any], evaluation: Evaluation, warnings: list[str]) -> Section:
    times = evaluation.tested.outcomes["time"]
    method = (
        f"The test is out of time. The same recipe was fitted on the applications before {day(times[0])}, and scored "
        f"on those from then to {day(times[-1])}. The model that serves was then fitted on them all."
        if evaluation.is_out_of_time
        else "Each labelled application was scored by parts of the model that had not seen it."
    )
    headline = {
        "Serving": summary["model"],
        "Applications": f"{summary['applications']:,}",
        f"Test AUC, {summary['target']}": tables.number(summary["auc"]),
        "Test KS": tables.number(summary["ks"]),
        "XGBoost alone, AUC": tables.number(summary["xgboost_auc"]),
    }
    return Section("Credit model", [figures(headline), *map(warning, warnings), f"{method} All intervals are 95%."])


def labels_section(dataset: TrainingSet, trained: list[str], notes: list[str]) -> Section:
    rows: list[list[tables.Cell]] = []
    for target in TARGETS:
        labelled = dataset.outcomes.filter(pl.col(target).is_not_null())
        count, positives = len(labelled), int(labelled[target].sum())
        rate, latest = (positives / count, day(labelled["time"][-1])) if count else (None, tables.MISSING)
        trains = "yes" if target in trained else "no"
        rows.append([target, _MEANINGS[target], count, positives, tables.percent(rate), latest, trains])
    headers = ["Target", "Meaning", "Labelled", "Positive", "Rate", "Mature up to", "Trained"]
    return Section("Labels and maturity", [tables.table(headers, rows), *([bullets(notes)] if notes else [])])
