"""Selects recorded credit scores."""

from datetime import UTC, datetime

import polars as pl

from lendstream.errors import UserError
from lendstream.events.topics import CREDIT_SCORES
from lendstream.history.folder import topic_files
from lendstream.history.outputs import scan_outputs
from lendstream.history.reader import History
from lendstream.times import format_time, to_ms


def all_scores(history: History) -> pl.LazyFrame:
    """Also those of erased people that a retention hold keeps, which every other reader leaves out."""
    return scan_outputs(
        CREDIT_SCORES, [path for folder in history.paths for path in topic_files(folder, CREDIT_SCORES)]
    )


def scores_between(history: History, since: datetime | None, until: datetime | None) -> pl.DataFrame:
    scores = all_scores(history)
    if since:
        scores = scores.filter(pl.col("time") >= to_ms(since.replace(tzinfo=since.tzinfo or UTC)))
    if until:
        scores = scores.filter(pl.col("time") < to_ms(until.replace(tzinfo=until.tzinfo or UTC)))
    found = scores.drop("reasons", "targets").sort("time", "id").collect()
    if found.is_empty():
        raise UserError(f"found no credit scores{' in that time' if since or until else ''}. Name a recorded history.")
    return found


def decisions(scores: pl.DataFrame, version: str) -> pl.DataFrame:
    made = scores.filter(bundle=version)
    if made.is_empty():
        raise UserError(
            f"bundle {version} scored nothing then. These did: {', '.join(scores['bundle'].unique().sort())}."
        )
    time = pl.Series("time", map(format_time, made["time"]))
    return made.select("application_id", "applicant_id", time, "bundle", "policy", "p_default", "decision", "rule")
