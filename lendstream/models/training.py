"""Trains both models on a history, and writes them as one bundle."""

from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

import polars as pl

from lendstream._util.progress import progress
from lendstream.config import Config
from lendstream.config.features import FeatureSet
from lendstream.events.topics import ACTIVITY, APPLICATIONS
from lendstream.events.values import fold
from lendstream.expressions import ExpressionError, names_in
from lendstream.features.defaults import prepare_features
from lendstream.features.offline.field_checks import check_fields
from lendstream.features.search import SearchResult, search_features
from lendstream.history.reader import History
from lendstream.models import manifest
from lendstream.models.bundle import CONTENTS, CREDIT, DROPOFF, REFERENCE, Bundle, Contents, bundle_writer
from lendstream.models.credit.credit_training import CreditOutcome, train_credit
from lendstream.models.credit.evaluation import tested_from_ms
from lendstream.models.credit.input_encoder import split_column
from lendstream.models.credit.report.input_tables import checks_section
from lendstream.models.credit.training_set import TrainingSet, read_training_set
from lendstream.models.dropoff.dropoff_training import train_dropoff
from lendstream.models.reference import Distribution, Reference
from lendstream.reports import Section, bullets, write_report
from lendstream.times import format_time

CreditMaker = Callable[[TrainingSet, FeatureSet, Config, Path, int], CreditOutcome]
"""Writes a credit model into a folder, given a seed."""

_NO_FEATURES = "The config's [features] table is empty, so no feature is used. Remove it to get the default set."


def train_bundle(
    history: History,
    config: Config,
    out: Path,
    seed: int = 0,
    overwrite: bool = False,
    *,
    search: bool = False,
    make_credit: CreditMaker = train_credit,
) -> Bundle:
    """Trains both models and writes the bundle to `out`.

    A model that the history has no labels for is left out, and the bundle's notes say why.
    """
    with bundle_writer(out, overwrite) as draft:
        draft.mkdir()
        chosen = search_before_test(history, config, seed=seed) if search else SearchResult({}, config, [], [])
        with progress("Choosing features"):
            history, features = prepare_features(history, chosen.config)
        config.credit.check_names(history.attributes(APPLICATIONS), features)
        with progress("Computing features"):
            check_fields(history, features)
            dataset = read_training_set(history, config, features)
        credit = make_credit(dataset, features, config, draft / CREDIT, seed)
        dropoff = train_dropoff(history, config, draft / DROPOFF, seed)

        outcomes = {CREDIT: (credit.trained, credit.summary), DROPOFF: (dropoff.trained, dropoff.summary)}
        summary = {name: figures for name, (trained, figures) in outcomes.items() if trained}
        known = set(map(fold, dataset.fields))
        profile = credit.profile.adjusted({name: each for name, each in config.fields.items() if fold(name) in known})
        notes = [*history.notes, *chosen.notes, *_unmatched_fields(config, known), *credit.notes, *dropoff.notes]
        notes += [_NO_FEATURES] if config.features == {} and not features else []
        contents = Contents(
            features=features,
            labels=config.labels,
            trained=list(summary),
            trained_until_ms=history.complete_until_ms,
            notes=notes,
            summary=summary,
            profile=profile,
            missing=history.missing,
            activity_fields={
                name: min(kinds, key=("number", "flag", "text").index)
                for name, kinds in sorted(history.common_attributes(ACTIVITY).items())
            },
        )
        (draft / CONTENTS).write_text(contents.model_dump_json(indent=2), encoding="utf-8")
        scores = {**credit.scores, **({"p_dropoff": dropoff.scores} if dropoff.trained else {})}
        reference = _reference(
            dataset.inputs.drop(credit.unmonitored), {name: pl.Series(values) for name, values in scores.items()}
        )
        (draft / REFERENCE).write_text(reference.model_dump_json(), encoding="utf-8")

        sections = [
            *credit.sections,
            *([checks_section(profile)] if profile.fields else []),
            *dropoff.sections,
            *chosen.sections,
        ]
        if other_notes := [*history.notes, *dropoff.notes]:
            sections.append(Section("Also left out", [bullets(other_notes)]))
        until = format_time(history.complete_until_ms)[:10]
        subtitle = f"Bundle {manifest.version_of(draft)}, trained on history up to {until}"
        write_report(draft / manifest.REPORT, "Model report", sections, subtitle)
        manifest.seal(draft)
    return Bundle.load(out)


def _unmatched_fields(config: Config, known: set[str]) -> list[str]:
    read_by_rules = {fold(rule.attribute) for rule in config.policy.knockouts.values() if rule.attribute}
    for source in (*config.policy.decision_expressions(), *config.policy.rule_expressions()):
        with suppress(ExpressionError):  # It is named when the policy is deployed.
            read_by_rules.update(map(fold, names_in(source.sql)))
    return [
        f"[fields.{name}] names no field of the history's applications, and none that a rule reads. Check its spelling."
        for name in config.fields
        if fold(name) not in known | read_by_rules
    ]


def _reference(columns: pl.DataFrame, scores: dict[str, pl.Series]) -> Reference:
    inputs: dict[str, dict[str, Distribution]] = {"field": {}, "feature": {}}
    for column in columns:
        source, name = split_column(column.name)
        inputs[source][name] = Distribution.of(column)
    distributions = {name: Distribution.of(values) for name, values in scores.items()}
    return Reference(scores=distributions, fields=inputs["field"], features=inputs["feature"])


def search_before_test(history: History, config: Config, **options: Any) -> SearchResult:
    """Searches for features, but not on the applications that a model's report will test on."""
    dataset = read_training_set(prepare_features(history, config, {}).history, config, {})
    return search_features(history, config, tested_from_ms=tested_from_ms(dataset), **options)
