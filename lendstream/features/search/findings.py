"""What the search found, in sentences and as the sections of its HTML report."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from markupsafe import Markup

from lendstream.config.features import FeatureSet
from lendstream.features.kernels import Floats
from lendstream.features.naming import describe
from lendstream.features.program import PICKING_AGGREGATES
from lendstream.features.search.loan_split import Flags, Split, rarer_class
from lendstream.features.search.rewards import RewardName
from lendstream.features.search.screening import Survey
from lendstream.features.search.search_run import SearchRun
from lendstream.features.search.selection import Choice
from lendstream.features.search.space import Candidate, Space
from lendstream.reports import Section, bullets, charts, tables
from lendstream.stats import UNKNOWN, Estimate, auc_estimate
from lendstream.times import describe_seconds

FIELDS, PRESENT, FOUND = "Application fields alone", "With the present features", "With the found features too"
_RATES = {"credit": "Approval rate", "draw_30": "Draw rate", "draw_90": "Draw rate"}
_REWARDS = {"gain": "fall in log loss", "iv": "information value"}


@dataclass(frozen=True)
class Findings:
    split: Split
    survey: Survey
    space: Space
    reward: RewardName
    runs: Mapping[str, SearchRun]
    cut_short: bool
    choices: Sequence[Choice]
    # The present features and the new ones.
    features: FeatureSet
    new_count: int
    names: Mapping[Candidate, str]
    # The test loans' risks by each model. There are none without test loans.
    risks: Mapping[str, Floats]

    @property
    def tested_bad(self) -> Flags:
        return self.split.loans.bad[self.split.tested]

    @property
    def gain(self) -> Estimate:
        return auc_estimate(self.tested_bad, self.risks[FOUND], self.risks[PRESENT]) if FOUND in self.risks else UNKNOWN


def notes(found: Findings) -> list[str]:
    split, evaluated = found.split, len({candidate for run in found.runs.values() for candidate in run.rewards})
    seen = split.loans.bad[~split.tested]
    lines = [
        f"The search evaluated {evaluated:,} candidates against {split.target}, "
        f"on {len(seen):,} labelled applications ({int(seen.sum()):,} positive)."
    ]
    if split.target in _RATES:
        lines.append(f"{split.target} is not a default label: these features were not tested against default.")
    if found.cut_short:
        lines.append("It was stopped early, so this is the best result so far.")
    present = len(found.features) - found.new_count
    if not found.new_count:
        cause = "no candidate added to the present model beyond chance"
        cause = cause if found.space.sources else "too few of these applications have earlier events that differ"
        return [*lines, f"It found nothing: {cause}. The {present} present features stay as they are."]
    return [*lines, f"It found {found.new_count} features to add to the {present} present ones.", _verdict(found)]


def _verdict(found: Findings) -> str:
    gain, bad = found.gain, found.tested_bad
    if math.isnan(gain.value):
        return "Verdict: not known. There are too few labels to test the found features on loans that were not seen."
    if gain.low > 0:
        verdict = "better"
    else:
        verdict = "worse, so keep just the present features" if gain.high < 0 else "no clear difference"
    return (
        f"Verdict: {verdict}. The found features change the AUC by {gain.value:+.3f} (95% interval {gain.low:+.3f} to "
        f"{gain.high:+.3f}) on the latest {len(bad):,} applications ({int(bad.sum()):,} positive), "
        "which were used for nothing else."
    )


def sections(found: Findings) -> list[Section]:
    *details, verdict = notes(found)
    blocks = [verdict, bullets(details)]
    if rarer_class(found.tested_bad) > 1:
        rows = [(name, *auc_estimate(found.tested_bad, risks)) for name, risks in found.risks.items()]
        blocks.append(tables.table(["A small XGBoost model of", "Test AUC", "95% interval from", "to"], rows))
    result = Section("Feature search", blocks)
    if not found.space.sources:
        return [result]
    chosen = [_features(found), _bins(found)] if found.choices else []
    return [result, _curves(found), *chosen, _space(found)]


def _curves(found: Findings) -> Section:
    curves = {
        name: ([0, *(count for count, _ in run.curve)], [0, *(value for _, value in run.curve)])
        for name, run in found.runs.items()
    }
    agent, baseline = found.runs.values()
    best, reward = baseline.curve[-1].mean_worth, _REWARDS[found.reward]
    reached = agent.evaluations_to_reach(best)
    verdict = "The agent did not reach it." if reached is None else f"The agent reached it in {reached:,}."
    return Section(
        "Learning curves",
        [
            f"The mean {reward} of each search's best candidates, near-copies left out. It is measured on the "
            "searched applications, so it compares the searches, and overstates what new applications will show. "
            f"Random search ended at {best:.3g} after {len(baseline.rewards):,} evaluations. {verdict}",
            charts.line("Best set so far", curves, "Distinct evaluations", f"Mean {reward}"),
        ],
    )


def _features(found: Findings) -> Section:
    rows = [
        (
            name := found.names[choice.confirmed.candidate],
            describe(name, found.features),
            choice.confirmed.unseen.information_value(),
            tables.number(choice.gain, 5),
        )
        for choice in found.choices
    ]
    return Section(
        "Found features",
        [
            "Both figures are from applications that the search did not explore, but that the set was chosen on. "
            "Information value (IV) is corrected for noise. Gain is how much the log loss of a model of all the "
            "inputs rises without the feature. A ratio's parts are in the set too.",
            tables.table(["Name", "Meaning", "IV", "Gain"], rows),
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
    if part.aggregate.startswith("since_") and choice.confirmed.candidate.versus is None:
        bounds = list(map(describe_seconds, edges))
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
