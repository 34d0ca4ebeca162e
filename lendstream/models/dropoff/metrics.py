"""Measures of scored prefixes. A label may be a share, as for a contacted journey."""

import math

import polars as pl

from lendstream import stats

LABEL, SCORE = pl.col("label"), pl.col("p_dropoff")


def auc(scored: pl.DataFrame) -> float:
    return stats.auc(scored["label"].to_numpy(), scored["p_dropoff"].to_numpy())


def reliability(scored: pl.DataFrame) -> stats.Calibration:
    return stats.calibration(scored["label"].to_numpy(), scored["p_dropoff"].to_numpy())


def calibration_error(scored: pl.DataFrame) -> float:
    return reliability(scored).error


def confusion(scored: pl.DataFrame, threshold: float) -> tuple[float, float, float, float]:
    """Leavers flagged, leavers missed, finishers flagged and finishers left alone."""
    labels, flagged = scored["label"].to_numpy(), scored["p_dropoff"].to_numpy() >= threshold
    caught, missed = labels[flagged].sum(), labels[~flagged].sum()
    return caught, missed, flagged.sum() - caught, (~flagged).sum() - missed


def share(part: float, whole: float) -> float:
    return part / whole if whole else math.nan
