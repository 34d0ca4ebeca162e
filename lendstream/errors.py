"""The error that commands show without a traceback."""

from pydantic import ValidationError


class UserError(Exception):
    """A mistake that the user can mend. The message says where, what was expected and found, and what to do."""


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
