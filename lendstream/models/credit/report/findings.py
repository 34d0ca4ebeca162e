"""What a reader must know before trusting the model. These go to the top of the report, and to the terminal."""

import math
from collections import defaultdict
from typing import Any

from lendstream.config.credit import CreditSettings
from lendstream.models.credit.book import Book
from lendstream.models.credit.encoder import split_column
from lendstream.models.credit.evaluation import Evaluation
from lendstream.models.credit.preparing import Prepared
from lendstream.models.credit.sample import Sample
from lendstream.models.credit.targets import APPROVAL, DEFAULT
from lendstream.stats import Estimate, auc, auc_estimate, ks

# A common rule of thumb for scorecards.
_ENOUGH_DEFAULTS = 500
_NOTABLE_AUC = 0.005


def gain_over_xgboost(evaluation: Evaluation) -> Estimate:
    return auc_estimate(*evaluation.judged("msis"), less=evaluation.judged("xgboost")[1])


def summarise(name: str, sample: Sample, evaluation: Evaluation) -> dict[str, Any]:
    labels, risk = evaluation.judged()
    figures = {
        "auc": auc(labels, risk),
        "ks": ks(labels, risk),
        **{f"{recipe}_auc": auc(*evaluation.judged(recipe)) for recipe in evaluation.scores},
        "default_rate": float(labels.mean()) if DEFAULT in sample.stages else math.nan,
    }
    return {
        "model": name,
        "target": evaluation.target,
        "applications": len(sample.values),
        "out_of_time": evaluation.is_out_of_time,
        **{key: None if math.isnan(value) else round(value, 4) for key, value in figures.items()},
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
    if not auc_estimate(*evaluation.judged()).low > 0.5:
        warnings.append(f"The test does not show that the model ranks {evaluation.target} better than chance.")
    gain = gain_over_xgboost(evaluation)
    if evaluation.serving == "msis" and gain.value < -_NOTABLE_AUC:
        warnings.append(
            f"XGBoost alone looks better on the test, by {-gain.value:.3f} AUC, which is "
            f"{'more than chance explains' if gain.high < 0 else 'within chance'}. The test cannot see rejects. "
            'To serve XGBoost, set `model = "xgboost"` under [credit].'
        )
    return warnings


def omitted_by_cause(book: Book, prepared: Prepared) -> dict[str, str]:
    names = defaultdict(list)
    for column, cause in (book.withheld | prepared.unused).items():
        names[cause].append(split_column(column)[1])
    return {cause: ", ".join(its_names) for cause, its_names in names.items()}


def omissions(book: Book, prepared: Prepared) -> list[str]:
    return [
        f"The credit model leaves out {names}: {cause}." for cause, names in omitted_by_cause(book, prepared).items()
    ]


def leak_warnings(prepared: Prepared, settings: CreditSettings) -> list[str]:
    warnings = []
    for column, evidence in prepared.leaks.items():
        name = split_column(column)[1]
        action = (
            "It is used, since `credit.allow_leaks` names it."
            if settings.allows_leak(name)
            else "It is left out. If it is known when an application is made, name it in `credit.allow_leaks`."
        )
        warnings.append(f"{name} is a suspected leak: {evidence}. {action}")
    return warnings
