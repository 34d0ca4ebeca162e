"""Adds what the feature search finds to the features that a bundle would have had anyway."""

from lendstream.config import Config
from lendstream.config.features import FeatureSet, Ratio
from lendstream.features.naming import unused
from lendstream.features.search import SearchResult, search_features
from lendstream.history.reader import History
from lendstream.reporting import Section, warning

_CAUTION = (
    "The search may have seen loans that the credit model is tested on, so that test may flatter the found features."
)


def with_searched(features: FeatureSet, history: History, config: Config, seed: int) -> SearchResult:
    found = search_features(history, config, seed=seed)
    cautions = [_CAUTION] if found.features else []
    heading = Section("Feature search", ["The sections below are the search's own.", *map(warning, cautions)])
    return SearchResult(merged(features, found.features), [*found.notes, *cautions], [heading, *found.sections])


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
