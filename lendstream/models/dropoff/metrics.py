"""Measures of scored prefixes. A label may be a share, as for a contacted journey."""

import math

import polars as pl

from lendstream import stats

LABEL, SCORE = pl.col("label"), pl.col("p_dropoff")


def auc(scored: pl.DataFrame) -> float:
    return stats.auc(scored["label"].to_numpy(), scored["p_dropoff"].to_numpy())


def reliability(scored: pl.DataFrame) -> pl.DataFrame:
    """The mean score and label of each tenth of the rows by score, and its size."""
    tenth = (SCORE.rank("min").cast(pl.Int64) - 1) * 10 // pl.len()
    return scored.group_by(tenth=tenth).agg(SCORE.mean(), LABEL.mean(), pl.len()).sort("tenth")


def calibration_error(scored: pl.DataFrame) -> float:
    """The mean distance between score and drop-off rate, over tenths."""
    return float(reliability(scored).select(((SCORE - LABEL).abs() * pl.col("len")).sum()).item() / len(scored))


def confusion(scored: pl.DataFrame, threshold: float) -> tuple[float, float, float, float]:
    """Leavers flagged, leavers missed, finishers flagged and finishers left alone."""
    labels, flagged = scored["label"].to_numpy(), scored["p_dropoff"].to_numpy() >= threshold
    caught, missed = labels[flagged].sum(), labels[~flagged].sum()
    return caught, missed, flagged.sum() - caught, (~flagged).sum() - missed


def share(part: float, whole: float) -> float:
    return part / whole if whole else math.nan
