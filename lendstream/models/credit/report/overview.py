"""The top of the report: headline figures and warnings. The warnings go to the terminal too."""

import math
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

import numpy as np

from lendstream.config.credit import CreditSettings
from lendstream.models.credit.benchmark import Benchmark
from lendstream.models.credit.description import APPROVAL, DEFAULT
from lendstream.models.credit.evaluation import Evaluation
from lendstream.models.credit.input_encoder import split_column
from lendstream.models.credit.input_selection import Selection
from lendstream.models.credit.leaks import PLAUSIBLE_AUC
from lendstream.models.credit.sample import Sample
from lendstream.models.credit.training_set import TrainingSet
from lendstream.reports import Section, figures, tables, warning
from lendstream.reports.tables import day
from lendstream.stats import Estimate, auc, auc_estimate, ks, rate_estimate

# A common rule of thumb for scorecards.
_ENOUGH_DEFAULTS, _ENOUGH_TESTED = 500, 30
_NOTABLE_AUC = 0.005

# The mean prediction is off if it is outside the observed rate's interval, and by at least this factor.
_NOTABLE_MISCALIBRATION = 1.2


def gain_over_xgboost(evaluation: Evaluation) -> Estimate:
    return auc_estimate(*evaluation.labelled("msis"), less=evaluation.labelled("xgboost")[1])


def summarise(name: str, sample: Sample, evaluation: Evaluation) -> dict[str, Any]:
    labels, risk = evaluation.labelled()
    interval = auc_estimate(labels, risk)
    measured = {
        "auc": auc(labels, risk),
        "auc_low": interval.low,
        "auc_high": interval.high,
        "ks": ks(labels, risk),
        **{f"{recipe}_auc": auc(*evaluation.labelled(recipe)) for recipe in evaluation.scores},
        "default_rate": float(labels.mean()) if DEFAULT in sample.stages else math.nan,
    }
    return {
        "model": name,
        "target": evaluation.target,
        "default_means": evaluation.tested.meanings.get(evaluation.target) if DEFAULT in sample.stages else None,
        "applications": len(sample.values),
        "tested_positives": int(labels.sum()),
        "out_of_time": evaluation.is_out_of_time,
        **{key: None if math.isnan(value) else round(value, 4) for key, value in measured.items()},
    }


def model_warnings(sample: Sample, evaluation: Evaluation) -> list[str]:
    warnings, title = [], evaluation.tested.title(evaluation.target)
    if DEFAULT not in sample.stages:
        warnings.append("No default target was trained, so `p_default` is null and scores have no reasons.")
    elif (defaults := int((sample.target(evaluation.target) == 1).sum())) < _ENOUGH_DEFAULTS:
        warnings.append(
            f"Too few defaults to rely on: the history has {defaults:,} for {title}, where "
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
        warnings.append(f"The test does not show that the model ranks {title} better than chance.")
    if DEFAULT in sample.stages:
        warnings += _default_warnings(evaluation)
    gain = gain_over_xgboost(evaluation)
    if evaluation.serving == "msis" and gain.value < -_NOTABLE_AUC:
        warnings.append(
            f"XGBoost alone looks better on the test, by {-gain.value:.3f} AUC, which is "
            f"{'more than chance explains' if gain.high < 0 else 'within chance'}. The test cannot see rejects. "
            'To serve XGBoost, set `model = "xgboost"` under [credit].'
        )
    return warnings


def _default_warnings(evaluation: Evaluation) -> Iterator[str]:
    labels, risk = evaluation.labelled()
    if (defaults := int(labels.sum())) < _ENOUGH_TESTED:
        yield f"The test has only {defaults} defaults, so its AUC may be far off, even outside its interval."
    elif (ranking := auc(labels, risk)) >= PLAUSIBLE_AUC:
        yield (
            f"An AUC of {ranking:.3f} is too good to take on trust: it usually comes from a leak. Check that each of "
            "the strongest inputs is known when an application is made, and name any other in `credit.exclude`."
        )
    predicted, observed = float(risk.mean()), rate_estimate(labels)
    is_notable = max(predicted, observed.value) > _NOTABLE_MISCALIBRATION * min(predicted, observed.value)
    if is_notable and not observed.low <= predicted <= observed.high:
        yield (
            f"The test's calibration is off: it predicted {tables.percent(predicted)} of defaults, and there were "
            f"{tables.ranged_percent(observed)}. The rate moves over time, so leave a margin in the cut-offs."
        )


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


def overview_section(
    summary: dict[str, Any], evaluation: Evaluation, warnings: list[str], benchmark: Benchmark | None
) -> Section:
    times, (labels, risk) = evaluation.tested.outcomes["time"], evaluation.labelled()
    method = (
        f"The test is out of time. The same recipe was fitted on the applications before {day(times[0])}, and scored "
        f"on those from then to {day(times[-1])}. The model that serves was then fitted on them all."
        if evaluation.is_out_of_time
        else "Each labelled application was scored by parts of the model that had not seen it."
    )
    title, events = evaluation.tested.title(evaluation.target), "defaults" if summary["default_means"] else "positive"
    headline = {
        "Serving": f"{summary['model']}\ntrained on {summary['applications']:,} applications",
        f"Test AUC, {title}": _with_range(auc_estimate(labels, risk)),
        "The test rests on": f"{int(labels.sum()):,} {events}\nof {len(labels):,} labelled",
        "Test KS": tables.number(summary["ks"]),
        "XGBoost alone, AUC": _with_range(auc_estimate(*evaluation.labelled("xgboost"))),
    }
    if benchmark:
        rows = ~np.isnan(evaluation.labels() + benchmark.risk)
        headline[f"{benchmark.name}, AUC"] = _with_range(auc_estimate(evaluation.labels()[rows], benchmark.risk[rows]))
    meaning = f"`p_default` is the chance that a loan is {summary['default_means']}. " * bool(summary["default_means"])
    blocks = [figures(headline), *map(warning, warnings), f"{meaning}{method} All intervals are 95%."]
    return Section("Credit model", blocks)


def _with_range(estimate: Estimate) -> str:
    value, low, high = map(tables.number, estimate)
    return "too few to tell" if math.isnan(estimate.value) else f"{value}\n{low} to {high}"
