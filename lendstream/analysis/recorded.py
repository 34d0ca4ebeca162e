"""What a recorded history holds about past decisions: the scores, and the bundles and policies behind them."""

from collections.abc import Iterable, Mapping
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

import polars as pl

from lendstream.config import ServingConfig
from lendstream.config.policy import Policy
from lendstream.errors import UserError
from lendstream.events.final_decision import DECIDED_BY, FINAL_OUTCOMES, REASON, FinalDecision
from lendstream.events.topics import BUNDLES, CREDIT_SCORES, OUTCOMES
from lendstream.history.columns import attribute_column, attributes_among
from lendstream.history.folder import topic_files
from lendstream.history.outputs import scan_outputs, standing_scores
from lendstream.history.reader import History
from lendstream.models.registry import BundleRegistry
from lendstream.services.recorder.archive import archived_deployments
from lendstream.times import format_time, to_ms


def versions_of(config: ServingConfig) -> set[str]:
    """Its `policy` and, if it names no intervention rules, the one that it had with the first release's defaults."""
    if "rules" in config.policy.model_fields_set:
        return {config.policy_version}
    rules = {name: {"trigger": rule.trigger} for name, rule in config.policy.rules.items()}
    return {config.policy_version, Policy.model_validate(config.policy.model_dump() | {"rules": rules}).version}


class AuditTrail:
    """`bundles` and `config` are for scores whose own the history lacks, such as a replay's."""

    def __init__(self, history: History, bundles: Iterable[Path] = (), config: ServingConfig | None = None) -> None:
        self.history = history
        self.bundles = BundleRegistry(archives=[folder / BUNDLES for folder in history.paths], named=bundles)
        self.given_config = config
        archived = [each.config for folder in history.paths for each in archived_deployments(folder)]
        known = [ServingConfig(), *archived, *([config] if config else [])]
        # By the `policy` that their scores carry.
        self.configs = {version: each for each in known for version in versions_of(each)}

    def scores(self) -> pl.LazyFrame:
        """Also those of erased people that a retention hold keeps, which every other reader leaves out.

        `unchecked` marks the scores of the first release, which had neither input checks nor revisions.
        """
        paths = [path for folder in self.history.paths for path in topic_files(folder, CREDIT_SCORES)]
        return scan_outputs(CREDIT_SCORES, paths, defaults=False).with_columns(
            pl.col("revision").fill_null(1),
            pl.col("input_issues").fill_null("[]"),
            pl.col("terms").fill_null("{}"),
            pl.col("explored").fill_null(False),
            unchecked=pl.col("revision").is_null(),
        )

    def final_decision(self, score: Mapping[str, Any]) -> FinalDecision | None:
        """On the application of that score."""
        outcomes = self.history.scan(OUTCOMES, [DECIDED_BY, REASON]).filter(
            pl.col("outcome").is_in(FINAL_OUTCOMES), **{key: score[key] for key in ("applicant_id", "application_id")}
        )
        if (found := outcomes.sort("time", "event_id").tail(1).collect()).is_empty():
            return None
        row = found.row(0, named=True)
        cells = ((key.name, row[attribute_column(*key)]) for key in attributes_among(found.columns))
        attributes = {name: value for name, value in cells if value is not None}
        return FinalDecision.of(row["outcome"], row["time"], attributes, score["decision"])

    def scores_between(self, since: datetime | None, until: datetime | None) -> pl.DataFrame:
        """Without their reasons and targets. A time with no offset is in UTC."""
        scores = self.scores()
        if since:
            scores = scores.filter(pl.col("time") >= to_ms(since.replace(tzinfo=since.tzinfo or UTC)))
        if until:
            scores = scores.filter(pl.col("time") < to_ms(until.replace(tzinfo=until.tzinfo or UTC)))
        found = scores.drop("reasons", "targets").sort("time", "id").collect()
        if found.is_empty():
            when = " in that time" if since or until else ""
            raise UserError(f"found no credit scores{when}. Name a recorded history.")
        return found

    def decisions(self, scores: pl.DataFrame, version: str) -> pl.DataFrame:
        """One bundle's last decision on each application among these scores, and whether it still stands."""
        made = scores.filter(bundle=version)
        if made.is_empty():
            raise UserError(
                f"bundle {version} scored nothing then. These did: {', '.join(scores['bundle'].unique().sort())}."
            )
        last = standing_scores(made.lazy()).collect().sort("time", "id")
        standing = standing_scores(self.scores().select("id", "applicant_id", "application_id", "time", "revision"))
        return last.select(
            "application_id",
            "applicant_id",
            pl.Series("time", map(format_time, last["time"])),
            *("bundle", "policy", "p_default", "decision", "rule", "revision"),
            standing=pl.col("id").is_in(standing.collect()["id"].implode()),
        )
