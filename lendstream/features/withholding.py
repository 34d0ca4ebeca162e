"""Which fields and features the `[credit]` settings keep from every model, and why."""

from lendstream.config.credit import CreditSettings
from lendstream.config.features import FeatureSet, Ratio

PROTECTED = "protected, or derived from a protected attribute"
_EXCLUDED = "named in `credit.exclude`, or derived from what is"
_CLICKSTREAM = "clickstream, which `credit.exclude_clickstream` excludes"


def cause_for_name(name: str, settings: CreditSettings) -> str | None:
    return PROTECTED if settings.protects(name) else _EXCLUDED if settings.excludes(name) else None


def cause_for_feature(name: str, features: FeatureSet, settings: CreditSettings) -> str | None:
    feature = features[name]
    if isinstance(feature, Ratio):
        causes = [cause_for_feature(part, features, settings) for part in feature.ratio]
    else:
        causes = [cause_for_name(field, settings) for field in [*feature.fields, feature.by]]
        causes.append(_CLICKSTREAM if settings.exclude_clickstream and feature.on == "activity" else None)
    return next(filter(None, [cause_for_name(name, settings), *causes]), None)
