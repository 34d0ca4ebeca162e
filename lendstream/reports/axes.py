"""A chart's axis: round ticks, and the place of a value along it."""

import math
from collections.abc import Iterable
from dataclasses import dataclass


@dataclass(frozen=True)
class Axis:
    ticks: list[float]
    start_px: float
    end_px: float

    @classmethod
    def covering(cls, values: Iterable[float], start_px: float, end_px: float) -> "Axis":
        finite = [float(value) for value in values if math.isfinite(value)] or [0.0]
        low, high = min(finite), max(finite)
        if math.isclose(low, high):
            high = low + (abs(low) or 1)
        rough = (high - low) / 5
        power = 10 ** math.floor(math.log10(rough))
        step = next(power * factor for factor in (1, 2, 5, 10) if power * factor >= rough * (1 - 1e-9))
        first, last = math.floor(low / step + 1e-9), math.ceil(high / step - 1e-9)
        return cls([index * step for index in range(first, last + 1)], start_px, end_px)

    def place(self, value: float) -> float:
        share = (value - self.ticks[0]) / (self.ticks[-1] - self.ticks[0])
        return round(self.start_px + float(share) * (self.end_px - self.start_px), 1)

    def labelled(self, percent: bool) -> list[tuple[float, str]]:
        return [(self.place(tick), f"{tick * 100:,.6g}%" if percent else f"{tick:,.10g}") for tick in self.ticks]
