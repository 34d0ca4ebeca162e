"""Measures of scored prefixes. A label may be a share, as for a contacted journey."""

import math

import numpy as np
import polars as pl
from sklearn.metrics import roc_auc_score

LABEL, SCORE = pl.col("label"), pl.col("p_dropoff")


def auc(scored: pl.DataFrame) -> float:
    labels, scores = scored["label"].to_numpy(), scored["p_dropoff"].to_numpy()
    if not 0 < labels.sum() < len(labels):
        return math.nan
    weights = np.concatenate([labels, 1 - labels])
    sides, kept = np.repeat([1, 0], len(labels)), weights > 0
    return float(roc_auc_score(sides[kept], np.tile(scores, 2)[kept], sample_weight=weights[kept]))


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
