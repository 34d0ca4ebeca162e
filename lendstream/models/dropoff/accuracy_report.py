"""The report's section on how well the drop-off model ranks, and whether its probabilities can be believed."""

import polars as pl

from lendstream import stats
from lendstream.models.dropoff.action_encoder import Vocabulary
from lendstream.reports import Section, charts, figures
from lendstream.reports.tables import number, percent

LABEL, SCORE = pl.col("label"), pl.col("p_dropoff")

_FEWEST_OF_EACH_OUTCOME = 10
_STEP_RANGES = (1, 5), (6, 15), (16, 30)


def auc(scored: pl.DataFrame) -> float:
    """The AUC of scored steps. A label may be a share, as for a contacted journey."""
    return stats.auc(scored["label"].to_numpy(), scored["p_dropoff"].to_numpy())


def reliability(scored: pl.DataFrame) -> stats.Calibration:
    return stats.calibration(scored["label"].to_numpy(), scored["p_dropoff"].to_numpy())


def calibration_error(scored: pl.DataFrame) -> float:
    return reliability(scored).error


def accuracy_section(validation: pl.DataFrame, vocabulary: Vocabulary, summary: dict[str, float]) -> Section:
    by_step = validation.partition_by("step")
    enough = [
        rows for rows in by_step if min(rows["label"].sum(), (1 - rows["label"]).sum()) >= _FEWEST_OF_EACH_OUTCOME
    ]
    steps = [rows["step"][0] for rows in enough]
    rates = validation.group_by("step").agg(SCORE.mean(), LABEL.mean(), pl.len()).sort("step")
    calibrations = {
        f"Steps {first} to {last}": reliability(validation.filter(pl.col("step").is_between(first, last)))
        for first, last in _STEP_RANGES
        if first <= len(by_step)
    }
    attributes = ", ".join([*vocabulary.numbers, *vocabulary.categories]) or "none"
    headline = {
        "Journeys": number(summary["journeys"], 0),
        "Dropped off": percent(summary["dropoff_rate"]),
        "AUC, all steps pooled": number(summary["auc"]),
        "AUC before closing actions": number(summary["auc_before_closing"]),
        "Calibration error": percent(summary["calibration_error"]),
    }
    return Section(
        "Drop-off: accuracy",
        [
            figures(headline),
            f"The model knows {len(vocabulary.actions):,} actions and reads their timing. Attributes: {attributes}.",
            f"It averages three GRUs, each of which held back a random sixth of the applicants. The figures are for "
            f"{len(by_step[0]):,} such journeys, each scored by the one GRU that held it back and calibrated on the "
            "others. They do not show how the model ages.",
            charts.line("AUC by step", {"AUC": (steps, map(auc, enough))}, "Step", "AUC", y_includes=[0.5]),
            charts.line(
                "Journeys that reach each step", {"": (rates["step"], rates["len"])}, "Step", "Journeys", y_includes=[0]
            ),
            charts.line(
                "Calibration, in bands of equal size",
                {name: (groups.predicted, groups.observed) for name, groups in calibrations.items()},
                "Predicted",
                "Dropped off",
                x_percent=True,
                y_percent=True,
                diagonal=True,
            ),
            charts.line(
                "Calibration at each step",
                {"Predicted": (rates["step"], rates["p_dropoff"]), "Observed": (rates["step"], rates["label"])},
                "Step",
                "Drop-off rate",
                y_percent=True,
                y_includes=[0],
            ),
        ],
    )
