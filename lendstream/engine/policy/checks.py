"""Checks a config against the bundle that it is to serve with. This is done once, before it is deployed."""

from collections.abc import Iterator

from lendstream.config import ServingConfig
from lendstream.config.features import formula_fields, velocities
from lendstream.engine.policy.scopes import ApplicationScope, compared_kind, known_fields
from lendstream.errors import UserError, nearest
from lendstream.events.values import fold, matches
from lendstream.history.typed_columns import read_or_none
from lendstream.models.bundle import Bundle

# From this likeness on, a name or a value that training never saw is taken to be a slip, and not a new one.
_MISSPELT = 0.8
_DECLARE = "A field that training never saw needs a [fields.NAME] section with its `kind`."


def check_config(bundle: Bundle, config: ServingConfig) -> None:
    """Refuses a config that cannot do what it says with this bundle."""
    scope = ApplicationScope(bundle, config)
    faults = [
        *scope.faults,
        *([_DECLARE] if any("nothing is named" in fault for fault in scope.faults) else []),
        *_faults_in_expressions(bundle, config, scope),
        *_faults_in_knockouts(bundle, config),
        *_faults_in_fields(bundle, config, scope),
    ]
    if faults:
        raise UserError(" ".join(faults))


def config_warnings(bundle: Bundle, config: ServingConfig) -> list[str]:
    """What may be meant, but is worth knowing before it serves."""
    known = set(map(fold, known_fields(bundle, config)))
    return [
        f"policy.knockouts.{name} reads {rule.attribute!r}, which bundle {bundle.version} does not know. "
        "Every application that lacks it will be referred."
        for name, rule in config.policy.knockouts.items()
        if rule.attribute and known and fold(rule.attribute) not in known
    ]


def _faults_in_expressions(bundle: Bundle, config: ServingConfig, scope: ApplicationScope) -> Iterator[str]:
    fields = known_fields(bundle, config)
    for source, expression in scope.expressions.items():
        for name in expression.names:
            if name in fields and name in bundle.features:
                yield f"{source.place}: {name!r} is both a field and a feature. Rename the feature."
            values = (fields[name].values if name in fields else None) or []
            for text in expression.compared.get(name, ()):
                is_known = any(matches(value, text) for value in values)
                if not is_known and (close := nearest(text, map(str, values), _MISSPELT)):
                    yield (
                        f"{source.place}: {name} was never {text!r} in training. Did you mean {close!r}? "
                        f"If not, list it in `values` under [fields.{name}]."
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
        elif compared_kind(rule) == "number" and not rule.one_of:
            has_no_numbers = field.values and all(read_or_none("number", value) is None for value in field.values)
            if field.kind == "flag" or has_no_numbers:
                yield f"{start} not a number, so it cannot be `below` or `above` one. Use `one_of`."


def _faults_in_fields(bundle: Bundle, config: ServingConfig, scope: ApplicationScope) -> Iterator[str]:
    kinds = {fold(name): field.kind for name, field in bundle.profile.fields.items()}
    model_fields = set(map(fold, bundle.model_fields))
    known = {
        *bundle.profile.fields,
        *bundle.reference.fields,
        *formula_fields(bundle.features),
        *scope.fields_read,
        *(name for feature in velocities(bundle.features).values() for name in (feature.by, *feature.fields)),
    }
    for name, settings in config.fields.items():
        section, kind = f"[fields.{name}]", kinds.get(fold(name))
        # An expression with a fault may be what reads it.
        if fold(name) not in map(fold, known) and not scope.faults:
            yield (
                f"{section} names no field of bundle {bundle.version}, and none that a rule reads. "
                f"Check its spelling. The bundle's fields are: {', '.join(bundle.profile.fields) or 'none'}."
            )
        elif fold(name) in model_fields and settings.kind not in (None, kind):
            yield f"{section} sets `kind`, but the model reads it as {kind}. Train again with this config."
        elif settings.has_range and (settings.kind or kind or "number") != "number":
            yield f"{section} sets `min` or `max`, but the field is read as {kind}, not as a number."
