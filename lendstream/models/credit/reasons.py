"""Says in plain words why an application is riskier than the reference group."""

from functools import cached_property

from pydantic import BaseModel

from lendstream.events.values import Value

REFERENCE_GROUP = "borrowers who did not default"
_LONGEST_TEXT = 60
_TIME_UNITS = (("days", 86_400), ("hours", 3600), ("minutes", 60), ("seconds", 1))


class Wording(BaseModel, frozen=True):
    label: str
    typical: Value
    """The reference group's median or commonest value, or None if most of the group lack one."""
    in_seconds: bool = False
    text: str | None = None
    """The lender's own words for the whole reason."""

    def write(self, value: Value) -> str:
        if value is None:
            return "missing"
        if isinstance(value, bool):
            return "yes" if value else "no"
        if isinstance(value, str):
            return f'"{value}"' if len(value) <= _LONGEST_TEXT else f'"{value[:_LONGEST_TEXT]}\N{HORIZONTAL ELLIPSIS}"'
        if self.in_seconds:
            unit, seconds = next((pair for pair in _TIME_UNITS if value >= 2 * pair[1]), _TIME_UNITS[-1])
            return f"{_number(value / seconds)} {unit}"
        return _number(value)

    def explain(self, value: Value) -> str:
        """Such as "Income is 900, against a typical 2,100 for borrowers who did not default"."""
        return self.write(value).join(self._around_value) if self.text is None else self.text

    @cached_property
    def _around_value(self) -> tuple[str, str]:
        usual = (
            "while it is usually missing" if self.typical is None else f"against a typical {self.write(self.typical)}"
        )
        return f"{self.label[:1].upper()}{self.label[1:]} is ", f", {usual} for {REFERENCE_GROUP}"


def _number(value: float) -> str:
    return f"{value:,.0f}" if 100 <= abs(value) < 1e15 else f"{value:.3g}"
