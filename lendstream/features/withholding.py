"""Which fields and features the `[credit]` settings keep from every model, and why."""

from lendstream.config.credit import CreditSettings, is_age
from lendstream.config.features import FeatureSet, formula_fields, velocities, with_parts

PROTECTED = "protected, or derived from a protected attribute"
_EXCLUDED = "named in `credit.exclude`, or derived from what is"
_BENCHMARK = "the `credit.benchmark`, or derived from it"
_FROM_AGE = "derived from an age, so those of 62 and over cannot be kept from losing by it"
_CLICKSTREAM = "clickstream, which `credit.exclude_clickstream` excludes"


def cause_for_name(name: str, settings: CreditSettings) -> str | None:
    if settings.is_benchmark(name):
        return _BENCHMARK
    return PROTECTED if settings.protects(name) else _EXCLUDED if settings.excludes(name) else None


def cause_for_feature(name: str, features: FeatureSet, settings: CreditSettings) -> str | None:
    """A feature is withheld with any field or feature that it is computed from."""
    sources = with_parts([name], features)
    windows = velocities(sources).values()
    names = [*sources, *formula_fields(sources), *(field for each in windows for field in (*each.fields, each.by))]
    causes = [cause_for_name(each, settings) for each in names]
    causes += [_CLICKSTREAM for each in windows if settings.exclude_clickstream and each.on == "activity"]
    causes += [_FROM_AGE for each in names if is_age(each) and not is_age(name)]
    return next(filter(None, causes), None)
