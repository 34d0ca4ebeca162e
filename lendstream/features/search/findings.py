"""What the search found, in sentences and as the sections of its HTML report."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from markupsafe import Markup

from lendstream.config.features import FeatureSet
from lendstream.features.naming import describe
from lendstream.features.program import PICKING_AGGREGATES
from lendstream.features.search.cross_validation import Measurement
from lendstream.features.search.loan_split import Split
from lendstream.features.search.screening import Survey
from lendstream.features.search.search_run import SearchRun
from lendstream.features.search.selection import Choice
from lendstream.features.search.space import Candidate, Space
from lendstream.reports import Section, bullets, charts, tables

FIELDS, DEFAULTS, FOUND = "Application fields alone", "With the default features", "With the found features"
_RATES = {"credit": "Approval rate", "draw_30": "Draw rate", "draw_90": "Draw rate"}


@dataclass(frozen=True)
class Findings:
    split: Split
    survey: Survey
    space: Space
    runs: Mapping[str, SearchRun]
    cut_short: bool
    choices: Sequence[Choice]
    features: FeatureSet
    names: Mapping[Candidate, str]
    measured: Mapping[str, Measurement]


def notes(found: Findings) -> list[str]:
    split, evaluated = found.split, len({candidate for run in found.runs.values() for candidate in run.rewards})
    lines = [
        f"The search evaluated {evaluated:,} candidates against {split.target}, "
        f"on {len(split.loans):,} labelled applications ({int(split.loans.bad.sum()):,} positive)."
    ]
    if split.target in _RATES:
        lines.append(f"{split.target} is not a default label: these features were not tested against default.")
    if found.cut_short:
        lines.append("It was stopped early, so this is the best result so far.")
    if not found.space.sources:
        return [*lines, "It found nothing: too few of these applications have earlier events that differ."]
    if not found.features:
        return [*lines, "It found nothing: no candidate helped beyond chance on the applications kept from the search."]
    fields, defaults, own = (found.measured[name].auc for name in (FIELDS, DEFAULTS, FOUND))
    if own < defaults:
        lines.append("The default features did better than the found ones: add to them rather than replace them.")
    return [
        *lines,
        f"It found {len(found.features)} features. AUC is {own:.3f} with them, {defaults:.3f} with the default "
        f"features and {fields:.3f} with the application's fields alone.",
        _measured_on(split),
    ]


def sections(found: Findings) -> list[Section]:
    gains = [
        (name, each.features, each.auc, f"{each.auc - found.measured[FIELDS].auc:+.3f}", each.mean_information_value)
        for name, each in found.measured.items()
    ]
    result = Section(
        "Feature search", [bullets(notes(found)), tables.table(["Model", "Features", "AUC", "Gain", "Mean IV"], gains)]
    )
    if not found.space.sources:
        return [result]
    chosen = [_features(found), _bins(found)] if found.choices else []
    return [result, _curves(found), *chosen, _space(found)]


def _measured_on(split: Split) -> str:
    if split.tested.any():
        return f"These figures are from the latest {int(split.tested.sum()):,} applications, used for nothing else."
    return "There were too few labels to keep a test set apart, so the found features' figures are optimistic."


def _curves(found: Findings) -> Section:
    curves = {
        name: ([0, *(count for count, _ in run.curve)], [0, *(value for _, value in run.curve)])
        for name, run in found.runs.items()
    }
    agent, baseline = found.runs.values()
    best = baseline.curve[-1].mean_information_value
    reached = agent.evaluations_to_reach(best)
    verdict = "The agent did not reach it." if reached is None else f"The agent reached it in {reached:,}."
    if (default_value := found.measured[DEFAULTS].mean_information_value) is not None:
        curves["default features"] = ([0, len(agent.rewards)], [default_value] * 2)
    return Section(
        "Learning curves",
        [
            "The mean information value (IV) of each search's best candidates, near-copies left out, on the searched "
            f"applications. Random search ended at {best:.3f} after {len(baseline.rewards):,} evaluations. {verdict}",
            charts.line("Best set so far", curves, "Distinct evaluations", "Mean IV"),
        ],
    )


def _features(found: Findings) -> Section:
    rows = [
        (
            name := found.names[choice.confirmed.candidate],
            describe(name, found.features),
            choice.confirmed.searched.information_value(),
            choice.confirmed.unseen.information_value(),
            tables.number(choice.gain, 5),
        )
        for choice in found.choices
    ]
    return Section(
        "Found features",
        [
            "IV is corrected for noise. Gain is how much the model's log loss on unseen applications rises without "
            "the feature. A ratio's parts are in the set too.",
            tables.table(["Name", "Meaning", "IV, searched", "IV, unseen", "Gain"], rows),
        ],
    )


def _bins(found: Findings) -> Section:
    rate = _RATES.get(found.split.target, "Default rate")
    return Section(f"{rate} by bin", [_bin_chart(found, choice) for choice in found.choices])


def _bin_chart(found: Findings, choice: Choice) -> Markup:
    searched, unseen = choice.confirmed.searched, choice.confirmed.unseen
    bads, everyone = searched.bads + unseen.bads, searched.bads + unseen.bads + searched.goods + unseen.goods
    labels = [*_bin_labels(found, choice), "missing"]
    rates = {
        f"{number + 1}. {label} ({count:,} applications)": bad / count
        for number, (label, bad, count) in enumerate(zip(labels, bads, everyone, strict=True))
        if count
    }
    return charts.bars(found.names[choice.confirmed.candidate], rates, percent=True)


def _bin_labels(found: Findings, choice: Choice) -> list[str]:
    part, edges = choice.confirmed.candidate.part, choice.confirmed.searched.edges
    for profile in found.survey.fields[part.source]:
        if profile.name == part.field and part.aggregate in PICKING_AGGREGATES and not profile.numeric:
            texts = [*(str(category) for category, _ in profile.categories), "other"]
            starts = [0, *(int(edge) + 1 for edge in edges)]
            return [", ".join(texts[start:stop]) for start, stop in zip(starts, [*starts[1:], None], strict=True)]
    bounds = [f"{edge:,.0f}" if abs(edge) >= 1000 else f"{edge:.4g}" for edge in edges]
    return [*(f"up to {bound}" for bound in bounds), f"over {bounds[-1]}" if bounds else "present"]


def _space(found: Findings) -> Section:
    rows = [
        (
            source.on,
            source.by,
            len(options.aggregates),
            ", ".join(filter(None, options.aggregates[()])),
            " ".join(options.windows),
        )
        for source, options in found.space.sources.items()
    ]
    return Section(
        "Search space",
        [
            f"After screening: {len(found.space.parts):,} velocity features, and the ratios of those that differ "
            "in one slot.",
            tables.table(["Topic", "By", "Filters", "Fields", "Windows"], rows),
        ],
    )
