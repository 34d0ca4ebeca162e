"""Compares the features that workers scored with those rebuilt offline from the recorded events."""

import math
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from functools import cache
from typing import Any

import msgspec
import polars as pl

from lendstream.analysis.recorded import AuditTrail
from lendstream.config.features import APPLICANT, FeatureSet, Velocity, formula_fields, velocities
from lendstream.config.fields import missing_codes
from lendstream.engine.time.watermark import TRUSTED_FOR_MS
from lendstream.events import AttributeValue
from lendstream.events.encoding import output_id
from lendstream.events.topics import APPLICATIONS, CREDIT_SCORES
from lendstream.events.values import merge_codes
from lendstream.features.derived import Application, DerivedFeatures
from lendstream.features.offline.feature_table import feature_table, with_fields
from lendstream.features.offline.field_values import entity_keys, scan_fields, sent_values
from lendstream.history.folder import topic_files
from lendstream.history.reader import History
from lendstream.history.spool import scan_parquet
from lendstream.history.typed_columns import attributes_of
from lendstream.services.recorder.journal import JOURNAL
from lendstream.times import format_time

INCOMPLETE = "the score named it as incomplete"
LATE = "an event in its window arrived after the application"
ERASED = "someone has been erased since, and may have shared the entity"


@dataclass
class Difference:
    """One feature of one score, and the likely reason why its rebuilt value is another."""

    application_id: str
    revision: int
    time: str
    feature: str
    scored: AttributeValue
    rebuilt: AttributeValue
    cause: str | None = None


@dataclass
class Verdict:
    """What `verify_features` found. Every revision's score is compared."""

    compared: int = 0
    applications: int = 0
    # Scores whose application is not in the history, such as those of erased people.
    left_out: int = 0
    differences: list[Difference] = field(default_factory=list)
    # Differences with no known cause that are in scores of the first release.
    in_unchecked_scores: int = 0

    @property
    def unexplained(self) -> int:
        return sum(difference.cause is None for difference in self.differences)

    def summary(self) -> str:
        causes = Counter(difference.cause or "no known cause" for difference in self.differences)
        lines = [
            f"Compared the features of {self.compared:,} scores of {self.applications:,} applications: "
            f"{len(self.differences) or 'no'} values differ."
        ]
        lines += [f"  {count:,}: {cause}" for cause, count in causes.most_common()]
        if self.left_out:
            lines.append(f"Left out {self.left_out:,} scores whose applications were erased, repeated or not recorded.")
        if self.in_unchecked_scores:
            lines.append(
                f"{self.in_unchecked_scores:,} with no known cause are in scores of an earlier release, which took "
                "other spellings and placeholders at face value, and counted an application each time it was sent."
            )
        return "\n".join(lines)


def verify_features(trail: AuditTrail, scores: pl.DataFrame) -> Verdict:
    versions = trail.history.scan(APPLICATIONS, ()).sort("time", "event_id", "applicant_id").collect()
    ids = [output_id(CREDIT_SCORES, *cause) for cause in versions.select(APPLICANT, "event_id").iter_rows()]
    scored = versions.with_columns(id=pl.Series(ids, dtype=pl.String)).join(
        scores.select("id", "bundle", "policy", "features", "incomplete_features", "unchecked"),
        on="id",
        maintain_order="left",
    )
    verdict = Verdict(len(scored), scored.n_unique([APPLICANT, "application_id"]), len(scores) - len(scored))
    for (version, policy), group in scored.group_by("bundle", "policy", maintain_order=True):
        bundle, config = trail.bundles.get(str(version)), trail.configs.get(str(policy))
        # The codes that the workers dropped then. The history's own are those of the latest deployment.
        codes = merge_codes(bundle.missing, missing_codes(config.fields if config else {}))
        history = replace(trail.history, missing=codes)
        for difference, is_unchecked in _differences(history, bundle.features, group):
            verdict.differences.append(difference)
            verdict.in_unchecked_scores += is_unchecked and difference.cause is None
    return verdict


def _differences(history: History, features: FeatureSet, scored: pl.DataFrame) -> Iterator[tuple[Difference, bool]]:
    """Each comes with whether its score is `unchecked`."""
    parts = velocities(features)
    rebuilt = feature_table(history, dict(parts), check=False, applications=scored)
    overtaken = cache(lambda name: _overtaken(history, parts[name], scored))
    last_erasure_ms = max(history.audit.erasures["erased_until"], default=None)
    lives = list(map(msgspec.json.decode, scored["features"]))
    # Ratios and expressions are checked against the parts as scored, so that one cause is reported once.
    attributes = attributes_of(with_fields(history, scored, formula_fields(features)))
    sources = map(Application, attributes, scored["time"], lives)
    derived = DerivedFeatures(features).on_rows(list(sources))
    rows = zip(scored.iter_rows(named=True), rebuilt.iter_rows(named=True), lives, derived, strict=True)
    for score, row, live, computed in rows:
        expected = computed | {name: _plain(row[name]) for name in parts}
        for name in (name for name in features if not _same(live.get(name), expected[name])):
            difference = Difference(
                score["application_id"],
                score["revision"],
                format_time(score["time"]),
                name,
                live.get(name),
                expected[name],
            )
            if name in parts:
                if name in msgspec.json.decode(score["incomplete_features"]):
                    difference.cause = INCOMPLETE
                elif score["id"] in overtaken(name):
                    difference.cause = LATE
                elif (
                    last_erasure_ms is not None
                    and last_erasure_ms >= score["time"] - parts[name].window_ms
                    and parts[name].by != APPLICANT
                ):
                    difference.cause = ERASED
            yield difference, score["unchecked"]


def _overtaken(history: History, feature: Velocity, scored: pl.DataFrame) -> set[str]:
    """The ids of the scores whose window holds an event that the worker cannot have seen in time."""
    events = _with_entities(history, feature.on, feature.by)
    applications = _with_entities(history, APPLICATIONS, feature.by).join(
        scored.lazy().select("id", APPLICANT, "event_id"), on=[APPLICANT, "event_id"]
    )
    margin_ms = 0 if feature.by == APPLICANT else TRUSTED_FOR_MS
    pairs = applications.select("id", "entity", "time", "arrived").join(
        events.select("entity", "time", "arrived"), on="entity"
    )
    in_window = pl.col("time_right").is_between(pl.col("time") - feature.window_ms, pl.col("time"), closed="left")
    return set(
        pairs.filter(in_window, pl.col("arrived_right") >= pl.col("arrived") - margin_ms)
        .select("id")
        .unique()
        .collect()["id"]
    )


def _arrivals(history: History, topic: str) -> pl.LazyFrame:
    paths = [path for folder in history.paths if (folder / JOURNAL).exists() for path in topic_files(folder, topic)]
    schema = pl.Schema({APPLICANT: pl.String, "event_id": pl.String, "arrived": pl.Int64})
    table = scan_parquet(*paths).select(schema.names()) if paths else pl.LazyFrame(schema=schema)
    return table.group_by(APPLICANT, "event_id").min()


def _with_entities(history: History, topic: str, by: str) -> pl.LazyFrame:
    """The topic's recorded events, each with its `entity` and the time when it `arrived`."""
    events = scan_fields(history, topic, [by]).collect()
    entities = events[APPLICANT] if by == APPLICANT else entity_keys(sent_values(events, topic, by))
    keys = events.select(APPLICANT, "event_id", "time", entity=entities)
    return keys.lazy().join(_arrivals(history, topic), on=[APPLICANT, "event_id"])


def _plain(value: Any) -> Any:
    return next((part for part in value.values() if part is not None), None) if isinstance(value, dict) else value


def _same(scored: Any, rebuilt: Any) -> bool:
    if isinstance(scored, float | int) and isinstance(rebuilt, float | int):
        return math.isclose(scored, rebuilt, rel_tol=1e-9)
    return bool(scored == rebuilt)
