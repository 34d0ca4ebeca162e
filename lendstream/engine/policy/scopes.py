"""The names that a policy's expressions may read with one bundle, and those expressions made ready to run."""

from collections.abc import Iterable, Mapping, Sequence

from lendstream.config import ServingConfig
from lendstream.config.decisions import Knockout
from lendstream.config.features import Velocity
from lendstream.config.policy import Source
from lendstream.events.values import Scalar, Value, fold
from lendstream.expressions import Evaluator, Expression, ExpressionError
from lendstream.history.columns import KIND_TYPES, Kind
from lendstream.history.typed_columns import read_or_none
from lendstream.models.bundle import Bundle
from lendstream.models.input_checks import FieldProfile, InputProfile, kind_of_value
from lendstream.models.reference import Distribution

PROBABILITIES = ("p_approve", "p_draw", "p_default")
SCORES = (*PROBABILITIES, "points")
DECISION = "decision"
SAFEST = {"p_default": 0.0, "points": 1e6}

# Each expression's result, by its text.
Results = Mapping[str, Value]


class Expressions:
    """Expressions that are evaluated together.

    One that does not fit the names is listed in `faults`, and its result is always unknown. A deployment with a fault
    is refused, but a challenger may have one.
    """

    def __init__(self, sources: Iterable[Source], kinds: Mapping[str, Kind]) -> None:
        types = {name: KIND_TYPES[kind] for name, kind in kinds.items()}
        self.checked: dict[Source, Expression] = {}
        self.faults: list[str] = []
        for source in sources:
            try:
                self.checked[source] = Expression(
                    source.sql, types, KIND_TYPES["flag"] if source.is_condition else None
                )
            except ExpressionError as error:
                self.faults.append(f"{source.place}: {error}")
        self._by_text = {source.sql: expression for source, expression in self.checked.items()}
        self._evaluator = Evaluator(list(self._by_text.values()))
        # Of the names that any of them reads.
        self.kinds = {name: kinds[name] for name in self._evaluator.types}

    def names_in(self, sql: str) -> Sequence[str]:
        return self._by_text[sql].names if sql in self._by_text else ()

    def evaluate(self, rows: Sequence[Mapping[str, Value]]) -> list[Results]:
        return [dict(zip(self._by_text, results, strict=True)) for results in self._evaluator.on_rows(rows)]

    def why_unknown(self, sql: str, row: Mapping[str, Value]) -> str:
        if sql not in self._by_text:
            return "it does not fit this bundle"
        if missing := [name for name in self.names_in(sql) if row.get(name) is None]:
            return f"{' and '.join(missing)} {'are' if len(missing) > 1 else 'is'} missing"
        return "it has no result, as after a division by zero"


class ApplicationScope:
    """An application's fields, features and scores. Where two share a name, the later kind of these has it."""

    def __init__(self, bundle: Bundle, config: ServingConfig) -> None:
        policy, fields = config.policy, known_fields(bundle, config)
        # A score that the bundle was not trained for has no distribution, and would always be null.
        untrained = {*PROBABILITIES} - bundle.reference.scores.keys() if bundle.reference.scores else set()
        untrained |= {"points"} if "p_default" in untrained else set()
        self.scores = {*SCORES} - untrained if bundle.credit else set()
        self._features = bundle.features.keys() - self.scores
        self.kinds: dict[str, Kind] = {name: field.kind for name, field in fields.items()}
        self.kinds |= {name: _feature_kind(name, bundle) for name in bundle.features}
        self.kinds |= dict.fromkeys(sorted(self.scores), "number")

        self.decisions = Expressions(policy.decision_expressions(), self.kinds)
        self.rules = Expressions(policy.rule_expressions("undrawn", "review"), self.kinds | {DECISION: "text"})
        self.expressions = self.decisions.checked | self.rules.checked
        self.faults = self.decisions.faults + self.rules.faults
        self._read = self.decisions.kinds | {name: kind for name, kind in self.rules.kinds.items() if name != DECISION}
        self.features_read = policy.features_used() | (self._features & self._read.keys())
        self.fields_read = [name for name in self._read if name not in self.scores | self._features]

        # The bundle's profile as the config adjusts it, with the further fields that rules read.
        checked = set(map(fold, (*bundle.profile.fields, *config.fields, *self.fields_read)))
        profile = {name: field for name, field in fields.items() if fold(name) in checked}
        # By field, the values that rules name, and special codes.
        self.named_values: dict[str, list[Scalar]] = {}
        for rule in policy.knockouts.values():
            if rule.attribute:
                self.fields_read.append(rule.attribute)
                self.named_values.setdefault(fold(rule.attribute), []).extend(rule.one_of)
                if fold(rule.attribute) not in map(fold, profile):
                    profile[rule.attribute] = FieldProfile(kind=compared_kind(rule))
        for name, settings in config.fields.items():
            self.named_values.setdefault(fold(name), []).extend(settings.special)
        for expression in self.expressions.values():
            for name, texts in expression.compared.items():
                self.named_values.setdefault(fold(name), []).extend(texts)
        self.profile = InputProfile(fields=profile, fewest_fields=bundle.profile.fewest_fields)

    def row(self, fields: Mapping[str, Value], features: Mapping[str, Value], score: object) -> dict[str, Value]:
        """The values that expressions read. `fields` are under the profile's names, and `score` has the scores."""
        return {
            name: getattr(score, name, None)
            if name in self.scores
            else read_or_none(kind, (features if name in self._features else fields).get(name))
            for name, kind in self._read.items()
        }


class JourneyScope:
    """A journey's progress and scores, and the latest value of each attribute of its actions."""

    def __init__(self, bundle: Bundle, config: ServingConfig) -> None:
        fields: dict[str, Kind] = {}
        # A bundle of format 1 knows only the attributes that its model reads.
        if vocabulary := bundle.dropoff and bundle.dropoff.vocabulary:
            fields |= dict.fromkeys(vocabulary.numbers, "number")
            fields |= {name: kind_of_value(known[0]) for name, known in vocabulary.categories.items() if known}
        fields |= {name: settings.kind for name, settings in config.fields.items() if settings.kind}
        own: dict[str, Kind] = {"step": "number", "last_action": "text"}
        own |= {"p_dropoff": "number"} if bundle.dropoff else {}
        at_action = bundle.activity_fields | fields | own
        at_stall: dict[str, Kind] = at_action | ({"p_no_return": "number"} if bundle.returns else {})
        self.kinds = {"dropoff_risk": at_action, "stalled": at_stall}
        self.rules = {
            trigger: Expressions(config.policy.rule_expressions(trigger), kinds)
            for trigger, kinds in self.kinds.items()
        }
        self.faults = [fault for expressions in self.rules.values() for fault in expressions.faults]
        read = {name for expressions in self.rules.values() for name in expressions.kinds}
        read.update(name for rule in config.policy.rules.values() if rule.trigger in self.kinds for name in rule.fields)
        # The attributes that the state must keep for each journey.
        self.fields_read = sorted(read - {*own, "p_no_return"})


def on_one_line(sql: str) -> str:
    return " ".join(sql.split())


def known_fields(bundle: Bundle, config: ServingConfig) -> dict[str, FieldProfile]:
    """The fields that training saw, and those that `[fields]` sections add."""
    # A bundle of format 1 has a profile only of the fields that its model reads.
    others = {name: FieldProfile(kind=_kind_of(each)) for name, each in bundle.reference.fields.items()}
    compared = {rule.attribute: rule for rule in config.policy.knockouts.values() if rule.attribute}
    fields, declared = dict(bundle.profile.fields), set(map(fold, config.fields))
    others |= {
        name: FieldProfile(kind=compared_kind(rule)) for name, rule in compared.items() if fold(name) in declared
    }
    for name, field in others.items():
        if fold(name) not in map(fold, fields):
            fields[name] = field
    # The checks must read a field as the model does.
    model_fields = set(map(fold, bundle.model_fields))
    sections = {
        name: settings.model_copy(update={"kind": None}) if fold(name) in model_fields else settings
        for name, settings in config.fields.items()
    }
    return InputProfile(fields=fields).adjusted(sections).fields


def _feature_kind(name: str, bundle: Bundle) -> Kind:
    feature = bundle.features[name]
    if isinstance(feature, Velocity) and feature.aggregate not in ("first", "last"):
        return "number"
    if name in bundle.reference.features:
        return _kind_of(bundle.reference.features[name])
    return "text" if isinstance(feature, Velocity) else "number"


def _kind_of(distribution: Distribution) -> Kind:
    if distribution.edges is not None:
        return "number"
    return kind_of_value(distribution.categories[0]) if distribution.categories else "text"


def compared_kind(rule: Knockout) -> Kind:
    if rule.below is not None or rule.above is not None:
        return "number"
    kinds = set(map(kind_of_value, rule.one_of))
    return "text" if "text" in kinds else "number" if "number" in kinds else "flag"
