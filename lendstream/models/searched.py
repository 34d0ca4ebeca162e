"""Adds what the feature search finds to the features that a bundle would have had anyway."""

from lendstream.config import Config
from lendstream.config.features import FeatureSet, Ratio
from lendstream.features.naming import unused
from lendstream.features.search import SearchResult, search_features
from lendstream.history.reader import History
from lendstream.models.credit.book import read_book
from lendstream.models.credit.evaluation import tested_from_ms
from lendstream.reports import Section

_HEADING = Section(
    "Feature search",
    [
        "The sections below are the search's own. It was given no application from the latest quarter of the labels "
        "on, so the credit model's test out of time does not flatter what it found."
    ],
)


def with_searched(features: FeatureSet, history: History, config: Config, seed: int) -> SearchResult:
    before_ms = tested_from_ms(read_book(history, config, {}))
    found = search_features(history, config, seed=seed, applications_before_ms=before_ms)
    return SearchResult(merged(features, found.features), found.notes, [_HEADING, *found.sections])


def merged(features: FeatureSet, found: FeatureSet) -> FeatureSet:
    """`found` has each ratio after its parts. A definition is kept once, and a name never changes its meaning."""
    result = dict(features)
    names: dict[str, str] = {}
    for name, feature in found.items():
        if isinstance(feature, Ratio):
            feature = Ratio(ratio=(names[feature.ratio[0]], names[feature.ratio[1]]))
        names[name] = next((known for known in result if result[known] == feature), None) or unused(name, result)
        result[names[name]] = feature
    return result
