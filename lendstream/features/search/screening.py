"""Infers the search space from a history, and narrows it to the columns that a tree model finds a use for."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from lendstream.config import Config
from lendstream.config.features import APPLICANT, FIELDLESS_AGGREGATES, NUMERIC_AGGREGATES, FeatureSet
from lendstream.events.topics import ACTIVITY, APPLICATIONS, OUTCOMES
from lendstream.events.values import fold
from lendstream.features.kernels.cells import MISSING
from lendstream.features.offline import in_threads
from lendstream.features.program import PICKING_AGGREGATES
from lendstream.features.search.cross_validation import as_inputs, fit
from lendstream.features.search.evaluator import Evaluator, FieldsBySource, value_column
from lendstream.features.search.space import Candidate, Filter, Part, Source, SourceOptions, Space
from lendstream.features.survey import FieldProfile, learnt_placeholders, shared_identifiers, survey_topic
from lendstream.history.reader import History

_MOST_IDENTIFIERS, _MOST_SURVEYED_FIELDS, _MOST_PROBED_FILTERS = 4, 60, 400
_KEPT_FILTERS, _KEPT_FIELDS = 32, 16
# A number with more values than this is not filtered on, and a text with more is not a category.
_MOST_LEVELS, _MOST_CATEGORIES = 12, 50
_FEWEST_LOANS, _LEAST_SHARE = 5, 0.003
# Applications and outcomes are sparse, so only these windows tell anything apart.
_SLOW_WINDOWS = ("1d", "7d", "30d", "90d", "180d", "365d")
# A decayed sum would need a sixth slot, for its half-life.
_SEARCHED_AGGREGATES = tuple(name for name in NUMERIC_AGGREGATES if name != "decayed_sum")
_PERSON = FieldProfile(APPLICANT, numeric=False, events=0, distinct=0, categories=[], carriers=[])


@dataclass(frozen=True)
class Survey:
    """The fields and windows that each source could be searched with."""

    fields: FieldsBySource
    windows: Mapping[Source, Sequence[str]]


def survey_sources(history: History, config: Config) -> Survey:
    """Every topic by every entity, with the fields that vary and are not excluded. It reads no labels."""
    exclude = config.credit.excludes
    identifiers = shared_identifiers(history, exclude)[:_MOST_IDENTIFIERS]
    by_source, windows = {}, {}
    for topic in (APPLICATIONS, OUTCOMES) if config.credit.exclude_clickstream else (ACTIVITY, APPLICATIONS, OUTCOMES):
        profile = survey_topic(history, topic, exclude)
        carried = set(map(fold, history.attributes(topic)))
        for by in [APPLICANT] * bool(profile.events) + [name for name in identifiers if fold(name) in carried]:
            fields = [field for field in profile.fields[:_MOST_SURVEYED_FIELDS] if fold(field.name) != fold(by)]
            by_source[Source(topic, by)] = fields + [_PERSON] * (by != APPLICANT)
            windows[Source(topic, by)] = profile.windows if topic == ACTIVITY else _SLOW_WINDOWS
    return Survey(by_source, windows)


def without_placeholders(history: History, survey: Survey) -> History:
    """The history without the placeholders that training would learn for any of the surveyed entities."""
    counts: FeatureSet = {str(source): Part(source, (), None, "count", "1d").definition() for source in survey.fields}
    return history.with_missing(learnt_placeholders(history, counts))


def screen(evaluator: Evaluator, survey: Survey, seed: int) -> Space:
    """Builds the search space from the filters and fields that gain most in one model of simple aggregates of all."""
    evaluator.load(list(survey.fields))
    probes = [probe for source in survey.fields for probe in _probes(source, survey)]
    columns = in_threads(lambda probe: as_inputs(evaluator.values(Candidate(probe))), probes)
    fewest = max(_FEWEST_LOANS, _LEAST_SHARE * len(evaluator.loans))
    # Two filters that pick the same events are one choice, and the simpler comes first.
    firsts = {(probes[at].source, probes[at].field, columns[at].tobytes()): at for at in reversed(range(len(probes)))}
    useful = [at for at in sorted(firsts.values()) if _minority(columns[at]) >= fewest]
    if not useful:
        return Space({})
    # Each tree sees few columns, so that one strong column does not hide its alternatives.
    inputs = np.column_stack([columns[at] for at in useful])
    model = fit(inputs, evaluator.loans.bad, column_share=0.3, seed=seed)
    gains = model.get_score(importance_type="total_gain")
    # A filter or a field is one choice, whichever entity it is used with.
    filters: Counter[tuple[str, Filter]] = Counter()
    fields: Counter[tuple[str, str | None]] = Counter()
    for column, at in enumerate(useful):
        probe, gain = probes[at], int(1000 * np.sum(gains.get(f"f{column}", 0)))
        filters[probe.source.on, probe.where] += gain
        fields[probe.source.on, probe.field] += gain
    kept_filters = {key for key, _ in filters.most_common(_KEPT_FILTERS)}
    kept_fields = {key for key, _ in fields.most_common(_KEPT_FIELDS)}

    sources = {}
    for source in dict.fromkeys(probes[at].source for at in useful):
        wheres = [probes[at].where for at in useful if probes[at].source == source]
        profiles = [p for p in survey.fields[source] if (source.on, p.name) in kept_fields or p is _PERSON]
        aggregates = {
            where: _aggregates(evaluator, source, where, profiles)
            for where in [(), *wheres]
            if not where or (source.on, where) in kept_filters
        }
        sources[source] = SourceOptions(survey.windows[source], aggregates)
    return Space(sources)


def _minority(column: np.ndarray) -> int:
    """How many loans differ from the commonest value."""
    return int(len(column) - np.unique(column, return_counts=True)[1].max())


def _probes(source: Source, survey: Survey) -> Iterator[Part]:
    """A few simple features for each field and filter, which stand for it in screening."""
    windows, profiles = survey.windows[source], survey.fields[source]
    for window in dict.fromkeys([windows[-1], windows[len(windows) * 2 // 3]]):
        yield Part(source, (), None, "count", window)
        for profile in profiles:
            for aggregate in ("mean", "min", "max") if profile.numeric else ("distinct",):
                yield Part(source, (), profile.name, aggregate, window)
    for where in list(_filters(profiles))[:_MOST_PROBED_FILTERS]:
        yield Part(source, where, None, "count", windows[-1])


def _filters(profiles: Sequence[FieldProfile]) -> Iterator[Filter]:
    for profile in sorted(profiles, key=lambda profile: profile.distinct):
        values = [value for value, _ in profile.categories]
        if not profile.numeric or all(isinstance(value, bool) for value in values):
            is_label = profile.name in ("action", "outcome")
            for value in values if is_label or profile.distinct <= _MOST_CATEGORIES else ():
                yield ((profile.name, (value,)),)
                # A category can mean different things in different actions.
                if not is_label and 1 < len(profile.carriers) <= 3 and any(p.name == "action" for p in profiles):
                    yield from ((("action", (action,)), (profile.name, (value,))) for action in profile.carriers)
        elif profile.distinct <= _MOST_LEVELS:
            levels = sorted(values)
            yield from (((profile.name, tuple(levels[least:])),) for least in range(1, len(levels)))


def _aggregates(
    evaluator: Evaluator, source: Source, where: Filter, profiles: Sequence[FieldProfile]
) -> dict[str | None, Sequence[str]]:
    events = evaluator.events(source, where)
    allowed: dict[str | None, Sequence[str]] = {None: FIELDLESS_AGGREGATES}
    for profile in profiles:
        cells = events.cells[events.rows[value_column(profile)]]
        cells = cells[cells != MISSING]
        if len(cells) < _FEWEST_LOANS or cells.min() == cells.max():
            continue
        if profile.numeric:
            allowed[profile.name] = _SEARCHED_AGGREGATES + PICKING_AGGREGATES
        else:
            is_category = 0 < len(profile.categories) <= _MOST_CATEGORIES
            allowed[profile.name] = ("distinct", *(PICKING_AGGREGATES if is_category else ()))
    return allowed
