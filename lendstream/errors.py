"""The error that commands show without a traceback."""

from collections.abc import Iterable
from difflib import get_close_matches

from pydantic import ValidationError


class UserError(Exception):
    """A mistake that the user can mend. The message says where, what was expected and found, and what to do."""


def nearest(name: str, known: Iterable[str], similarity: float = 0.6) -> str | None:
    """The known name that this one is likeliest to be a misspelling of, if any is close."""
    spellings = {each.lower(): each for each in known}
    return next(map(spellings.get, get_close_matches(name.lower(), spellings, 1, similarity)), None)


def suggest(name: str, known: Iterable[str]) -> str:
    """A sentence for the error about an unknown name: the nearest valid one, or else the valid ones."""
    names = sorted(known)
    if close := nearest(name, names):
        return f"Did you mean {close!r}?"
    return f"Expected one of: {', '.join(names[:40])}{', ...' * (len(names) > 40)}." if names else "None is known."


def describe_invalid(error: ValidationError) -> str:
    """Pydantic's findings on one line."""
    findings = []
    for finding in error.errors(include_url=False):
        place = ".".join(map(str, finding["loc"]))
        message = finding["msg"].removeprefix("Value error, ")
        if isinstance(finding["input"], str | int | float) and finding["type"] not in (
            "value_error",
            "extra_forbidden",
        ):
            message += f", found {finding['input']!r:.80}"
        findings.append(f"{place}: {message}" if place else message)
    return "; ".join(findings)


def check_format(what: object, found: int, newest: int) -> None:
    """Refuses stored data that a later release wrote. `what` names it, as a path or in words."""
    if found > newest:
        raise UserError(f"{what} has format {found}, and this Lendstream reads up to {newest}. Upgrade Lendstream.")
