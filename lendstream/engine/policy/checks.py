"""Checks a config against the bundle that it is to serve with. This is done once, before it is deployed."""

import re
from collections.abc import Iterable, Iterator

from lendstream.config import ServingConfig
from lendstream.config.features import formula_fields, velocities
from lendstream.config.policy import Policy, StalledRule
from lendstream.engine.policy.scopes import DECISION, ApplicationScope, JourneyScope, compared_kind, known_fields
from lendstream.errors import UserError, nearest, suggest
from lendstream.events.values import fold, matches
from lendstream.history.typed_columns import read_or_none
from lendstream.models.bundle import Bundle
from lendstream.models.input_checks import FieldProfile

# From this likeness on, a name or a value that training never saw is taken to be a slip, and not a new one.
_MISSPELT = 0.8
_PROBABILITIES = ("p_approve", "p_draw", "p_default")
_DECLARE = "A field that training never saw needs a [fields.NAME] section with its `kind`."


def check_config(bundle: Bundle, config: ServingConfig) -> None:
    """Refuses a config that cannot do what it says with this bundle."""
    scope, journeys = ApplicationScope(bundle, config), JourneyScope(bundle, config)
    unfit = scope.faults + journeys.faults
    faults = [
        *unfit,
        *([_DECLARE] if any("nothing is named" in fault for fault in unfit) else []),
        *_faults_in_expressions(bundle, config, scope),
        *_faults_in_knockouts(bundle, config),
        *_faults_in_rules(config.policy, scope, journeys),
        # An expression with a fault may be what reads a field.
        *(() if unfit else _faults_in_fields(bundle, config, [*scope.fields_read, *journeys.fields_read])),
    ]
    if faults:
        raise UserError(" ".join(faults))


def config_warnings(bundle: Bundle, config: ServingConfig) -> list[str]:
    """What may be meant, but is worth knowing before it serves."""
    fields = {fold(name): field for name, field in known_fields(bundle, config).items()}
    unknown = [
        f"policy.knockouts.{name} reads {rule.attribute!r}, which bundle {bundle.version} does not know. "
        "Every application that lacks it will be referred."
        for name, rule in config.policy.knockouts.items()
        if rule.attribute and fields and fold(rule.attribute) not in fields
    ]
    for name, rule in config.policy.knockouts.items():
        if rule.attribute and (field := fields.get(fold(rule.attribute))):
            texts = (choice for choice in rule.one_of or () if isinstance(choice, str))
            unknown += _unknown_values(f"policy.knockouts.{name}", rule.attribute, field, texts)
    return unknown + [
        f"policy.rules.{name} will contact nobody: bundle {bundle.version} cannot tell who will not come back. "
        "Train it again. To contact everyone who falls silent, name a `stalled` rule with no threshold and no costs."
        for name, rule in config.policy.rules.items()
        if isinstance(rule, StalledRule) and rule.fires_from is not None and bundle.dropoff and not bundle.returns
    ]


def _faults_in_expressions(bundle: Bundle, config: ServingConfig, scope: ApplicationScope) -> Iterator[str]:
    fields = known_fields(bundle, config)
    for source, expression in scope.expressions.items():
        for name in expression.names:
            if name in fields and name in bundle.features:
                yield f"{source.place}: {name!r} is both a field and a feature. Rename the feature."
            if name in _PROBABILITIES and (highest := max(expression.thresholds[name], default=0)) > 1:
                yield (
                    f"{source.place}: {name} is from 0 to 1, but is compared with {highest:g}. "
                    f"For {highest:g}%, write {highest / 100:g}."
                )
            if name in fields:
                yield from _unknown_values(source.place, name, fields[name], expression.compared.get(name, ()))


def _unknown_values(place: str, name: str, field: FieldProfile, texts: Iterable[str]) -> Iterator[str]:
    """A rule that names a value outside the field's closed set might never apply, and nobody would see that."""
    values = field.values or []
    for text in texts:
        if values and not any(matches(value, text) for value in values):
            yield (
                f"{place}: {name} was never {text!r} in training. {suggest(text, map(str, values))} "
                f"If it can occur, list it with the others in `values` under [fields.{name}]."
            )


def _faults_in_knockouts(bundle: Bundle, config: ServingConfig) -> Iterator[str]:
    fields = known_fields(bundle, config)
    by_name = {fold(name): field for name, field in fields.items()}
    for name, rule in config.policy.knockouts.items():
        if not rule.attribute:
            continue
        start = f"policy.knockouts.{name}: {rule.attribute!r} is"
        if (field := by_name.get(fold(rule.attribute))) is None:
            if close := nearest(rule.attribute, fields, _MISSPELT):
                yield f"{start} no field of bundle {bundle.version}. Did you mean {close!r}? {_DECLARE}"
        elif rule.one_of:
            texts = (choice for choice in rule.one_of if isinstance(choice, str))
            # `one_of` may name a value that training never saw, such as a country that was never lent to.
            slips = (text for text in texts if _resembles_a_value(text, field))
            yield from _unknown_values(f"policy.knockouts.{name}", rule.attribute, field, slips)
        elif compared_kind(rule) == "number":
            has_no_numbers = field.values and all(read_or_none("number", value) is None for value in field.values)
            if field.kind == "flag" or has_no_numbers:
                yield f"{start} not a number, so it cannot be `below` or `above` one. Use `one_of`."


def _resembles_a_value(text: str, field: FieldProfile) -> bool:
    """Whether it is nearly a known value, or is one with words added or left out, as "60 months" is "60"."""
    values = [str(value) for value in field.values or []]
    words, *known = (set(re.findall(r"[^\W_]+", each.lower())) for each in [text, *values])
    return nearest(text, values, _MISSPELT) is not None or any(each <= words or words <= each for each in known if each)


def _faults_in_rules(policy: Policy, scope: ApplicationScope, journeys: JourneyScope) -> Iterator[str]:
    terms = {term for band in policy.bands for term in band.terms} | policy.explored_terms.keys()
    for name, rule in policy.rules.items():
        known = journeys.kinds.get(rule.trigger) or {*scope.kinds, *terms, DECISION}
        for field in rule.fields:
            if field not in known:
                yield f"policy.rules.{name}.fields: nothing is named {field!r}. {suggest(field, known)}"
        # No consent has to match the channel of a staff alert, so it may have any name that is no slip.
        is_free = rule.trigger == "review" and not nearest(rule.channel, policy.known_channels, _MISSPELT)
        if rule.channel not in policy.known_channels and not is_free:
            yield (
                f"policy.rules.{name}.channel: {rule.channel!r} is unknown. "
                f"{suggest(rule.channel, policy.known_channels)} "
                f"For a channel of your own, add an empty [policy.channels.{rule.channel}] section."
            )


def _faults_in_fields(bundle: Bundle, config: ServingConfig, read_by_rules: list[str]) -> Iterator[str]:
    kinds = {fold(name): field.kind for name, field in bundle.profile.fields.items()}
    model_fields = set(map(fold, bundle.model_fields))
    known = {
        *bundle.profile.fields,
        *bundle.reference.fields,
        *formula_fields(bundle.features),
        *read_by_rules,
        *(name for rule in config.policy.rules.values() for name in rule.fields),
        *(name for feature in velocities(bundle.features).values() for name in (feature.by, *feature.fields)),
    }
    for name, settings in config.fields.items():
        section, kind = f"[fields.{name}]", kinds.get(fold(name))
        if fold(name) not in map(fold, known):
            yield (
                f"{section} names no field of bundle {bundle.version}, and none that a rule reads. "
                f"Check its spelling. The bundle's fields are: {', '.join(bundle.profile.fields) or 'none'}."
            )
        elif fold(name) in model_fields and settings.kind not in (None, kind):
            yield f"{section} sets `kind`, but the model reads it as {kind}. Train again with this config."
        elif settings.has_range and (settings.kind or kind or "number") != "number":
            yield f"{section} sets `min` or `max`, but the field is read as {kind}, not as a number."
