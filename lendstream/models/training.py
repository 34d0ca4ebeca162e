"""Trains both models on a history, and writes them as one bundle."""

from pathlib import Path

import polars as pl

from lendstream._util.atomic_write import atomic_write
from lendstream._util.progress import progress
from lendstream.config import Config
from lendstream.config.features import FeatureSet, Ratio
from lendstream.errors import UserError
from lendstream.events.values import fold
from lendstream.features.defaults import prepare_features
from lendstream.features.naming import unused
from lendstream.features.offline.field_checks import check_fields
from lendstream.features.search import SearchResult, search_features
from lendstream.history.reader import History
from lendstream.models import manifest
from lendstream.models.bundle import CONTENTS, CREDIT, DROPOFF, REFERENCE, Bundle, Contents
from lendstream.models.credit.credit_training import train_credit
from lendstream.models.credit.evaluation import tested_from_ms
from lendstream.models.credit.input_encoder import split_column
from lendstream.models.credit.report.input_tables import checks_section
from lendstream.models.credit.training_set import read_training_set
from lendstream.models.dropoff.dropoff_training import train_dropoff
from lendstream.models.reference import Distribution, Reference
from lendstream.reports import Section, bullets, write_report
from lendstream.times import format_time

_SEARCH_HEADING = Section(
    "Feature search",
    [
        "The sections below are the search's own. It was given no application from the latest quarter of the labels "
        "on, so the credit model's test out of time does not flatter what it found."
    ],
)


def train_bundle(
    history: History, config: Config, out: Path, seed: int = 0, overwrite: bool = False, *, search: bool = False
) -> Bundle:
    """Trains both models and writes the bundle to `out`.

    A model that the history has no labels for is left out, and the bundle's notes say why.
    """
    if out.exists() and not (out / manifest.MANIFEST).exists() and (out.is_file() or any(out.iterdir())):
        raise UserError(f"{out} already exists and is not a bundle, so it is never replaced. Name a new folder.")
    with atomic_write(out, overwrite=overwrite, may_hold=(CREDIT, DROPOFF)) as draft:
        draft.mkdir()
        with progress("Choosing features"):
            history, features = prepare_features(history, config)
        chosen = with_searched(features, history, config, seed) if search else SearchResult(features, [], [])
        if search:
            history, features = prepare_features(history, config, chosen.features)
        with progress("Computing features"):
            check_fields(history, features)
            dataset = read_training_set(history, config, features)
        credit = train_credit(dataset, features, config, draft / CREDIT, seed)
        dropoff = train_dropoff(history, config, draft / DROPOFF, seed)

        outcomes = {CREDIT: (credit.trained, credit.summary), DROPOFF: (dropoff.trained, dropoff.summary)}
        summary = {name: figures for name, (trained, figures) in outcomes.items() if trained}
        known = set(map(fold, dataset.fields))
        profile = credit.profile.adjusted({name: each for name, each in config.fields.items() if fold(name) in known})
        notes = [*history.notes, *chosen.notes, *_unmatched_fields(config, known), *credit.notes, *dropoff.notes]
        contents = Contents(
            features=features,
            labels=config.labels,
            trained=list(summary),
            trained_until_ms=history.complete_until_ms,
            notes=notes,
            summary=summary,
            profile=profile,
            missing=history.missing,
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


def with_searched(features: FeatureSet, history: History, config: Config, seed: int) -> SearchResult:
    """Adds what the feature search finds. The search is not shown the applications that the report tests on."""
    before_ms = tested_from_ms(read_training_set(history, config, {}))
    found = search_features(history, config, seed=seed, applications_before_ms=before_ms)
    return SearchResult(merged(features, found.features), found.notes, [_SEARCH_HEADING, *found.sections])


def merged(features: FeatureSet, found: FeatureSet) -> FeatureSet:
    """Both sets of features as one. A definition is kept once, and a name never changes its meaning.

    `found` must have each ratio after its parts.
    """
    result = dict(features)
    names: dict[str, str] = {}
    for name, feature in found.items():
        if isinstance(feature, Ratio):
            numerator, denominator = feature.ratio
            feature = Ratio(ratio=(names[numerator], names[denominator]))
        names[name] = next((known for known in result if result[known] == feature), None) or unused(name, result)
        result[names[name]] = feature
    return result
