"""Settles how each expression reads its fields and features, so that training and the worker read them alike."""

from collections.abc import Mapping

from lendstream.config.features import Feature, FeatureSet, Formula, Velocity, feature_named, formula_fields
from lendstream.config.fields import FieldSettings
from lendstream.events.topics import APPLICATIONS
from lendstream.events.values import fold
from lendstream.features.derived import compiled
from lendstream.features.offline.field_values import field_kinds
from lendstream.features.program import PICKING_AGGREGATES
from lendstream.history.columns import Kind
from lendstream.history.labels import standing_applications
from lendstream.history.reader import History
from lendstream.history.typed_columns import columns_of, read_column


def with_kinds(history: History, features: FeatureSet, fields: Mapping[str, FieldSettings] | None = None) -> FeatureSet:
    """The features, with `kinds` for each expression that lacks them. An expression that cannot work is refused."""
    unsettled = {name: each for name, each in features.items() if isinstance(each, Formula) and not each.kinds}
    if not unsettled:
        return features
    read = set(map(fold, formula_fields(features)))
    names = [name for name in history.attributes(APPLICATIONS) if not feature_named(name, features)]
    applications = standing_applications(history, [name for name in names if fold(name) in read]).collect()
    declared = {fold(name): settings.declared_kind for name, settings in (fields or {}).items()}
    # The fields that nothing reads are listed too, for the hint about a misspelt name.
    kinds: dict[str, Kind] = dict.fromkeys(names, "number")
    for name in names:
        if columns := columns_of(applications, name):
            kinds[name] = read_column(columns, declared.get(fold(name))).kind
    kinds |= {name: _kind_of_feature(history, feature) for name, feature in features.items()}
    settled = dict(features)
    for name, formula in unsettled.items():
        own = {each: kinds[each] for each in compiled(name, formula.expression, kinds).names if each in kinds}
        settled[name] = formula.model_copy(update={"kinds": own})
    return settled


def _kind_of_feature(history: History, feature: Feature) -> Kind:
    if isinstance(feature, Velocity) and feature.aggregate in PICKING_AGGREGATES:
        kinds = field_kinds(history, feature.on, feature.field or "")
        return kinds.pop() if len(kinds) == 1 else "number"
    return "number"
