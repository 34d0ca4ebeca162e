"""Trains both models on a history, and writes them as one bundle."""

from pathlib import Path

import polars as pl

from lendstream._util.atomic_write import atomic_write
from lendstream._util.progress import progress
from lendstream.config import Config
from lendstream.errors import UserError
from lendstream.events.values import fold
from lendstream.features.defaults import prepare_features
from lendstream.features.offline.field_checks import check_fields
from lendstream.features.search import SearchResult
from lendstream.history.reader import History
from lendstream.models import manifest
from lendstream.models.bundle import CONTENTS, CREDIT, DROPOFF, REFERENCE, Bundle, Contents
from lendstream.models.credit.book import read_book
from lendstream.models.credit.encoder import split_column
from lendstream.models.credit.report.inputs import checks_section
from lendstream.models.credit.training import train_credit
from lendstream.models.dropoff.training import train_dropoff
from lendstream.models.reference import Distribution, Reference
from lendstream.models.searched import with_searched
from lendstream.reports import Section, bullets, write_report
from lendstream.times import format_time


def train_bundle(
    history: History, config: Config, out: Path, seed: int = 0, overwrite: bool = False, *, search: bool = False
) -> Bundle:
    """A model that the history has no labels for is left out, and the bundle's notes say why."""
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
            book = read_book(history, config, features)
        credit = train_credit(book, features, config, draft / CREDIT, seed)
        dropoff = train_dropoff(history, config, draft / DROPOFF, seed)

        outcomes = {CREDIT: (credit.trained, credit.summary), DROPOFF: (dropoff.trained, dropoff.summary)}
        summary = {name: figures for name, (trained, figures) in outcomes.items() if trained}
        known = set(map(fold, book.fields))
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
            book.inputs.drop(credit.unmonitored), {name: pl.Series(values) for name, values in scores.items()}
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
