"""Refuses decision rules that read a protected attribute."""

import re
from collections.abc import Iterator

from lendstream.config.credit import CreditSettings, is_age, is_protected
from lendstream.config.features import FeatureSet, formula_fields, velocities, with_parts
from lendstream.config.policy import Policy

# The age of majority is nowhere higher.
_HIGHEST_MINIMUM_AGE = 21
_MINIMUM = re.compile(r'\s*"?([\w ]+?)"?\s*<=?\s*([0-9]{1,2})\s*')


def check_rules(policy: Policy, features: FeatureSet, settings: CreditSettings) -> None:
    """Raises ValueError for a knock-out, a band or a term that reads one which is not allowed by name."""
    for place, read in _names_read(policy):
        sources = with_parts([read], features) if read in features else {}
        fields = (field for each in velocities(sources).values() for field in (*each.fields, each.by))
        for name in (read, *formula_fields(sources), *fields):
            if is_protected(name) and not settings.allows_in_rules(name):
                minimum = f" A knock-out on an age below {_HIGHEST_MINIMUM_AGE} or less needs no such entry."
                raise ValueError(
                    f"{place} reads {name!r}, which looks like an attribute that lending law protects. If the rule is "
                    f"lawful, name it in `credit.allow_protected_in_rules`.{minimum if is_age(name) else ''}"
                )


def _names_read(policy: Policy) -> Iterator[tuple[str, str]]:
    """The place of each rule that is no minimum age, with each name that it reads."""
    minimums = set()
    for name, rule in policy.knockouts.items():
        place = f"policy.knockouts.{name}"
        if subject := rule.attribute or rule.feature:
            if rule.above is not None or rule.one_of or not _is_minimum_age(subject, rule.below or 0):
                yield place, subject
        elif (match := _MINIMUM.fullmatch(rule.when or "")) and _is_minimum_age(match[1], int(match[2])):
            minimums.add(f"{place}.when")
    for source in policy.decision_expressions():
        # It loads Polars, which a config with no expression does not need.
        from lendstream.expressions import ExpressionError, names_in

        try:
            names = [] if source.place in minimums else names_in(source.sql)
        except ExpressionError:
            # The check against the bundle says what is wrong with it.
            continue
        yield from ((source.place, name) for name in names)


def _is_minimum_age(name: str, limit: float) -> bool:
    return is_age(name) and 0 < limit <= _HIGHEST_MINIMUM_AGE
