"""The `[labels]` section: when an outcome counts as known."""

from typing import Self

from pydantic import Field, model_validator

from lendstream.config.section import Section, duration
from lendstream.times import DAY_MS, Duration

# A journey that is silent for longer starts again at step 1.
JOURNEY_MEMORY_MS = 90 * DAY_MS


class LabelSettings(Section):
    dropoff_horizon_ms: Duration = duration(
        "dropoff_horizon",
        "7d",
        description="A journey that has been silent for this long when the history ends was dropped.",
    )
    draw_30_ms: Duration = duration(
        "draw_30", "30d", description="The time from approval within which a draw counts for `draw_30`."
    )
    draw_90_ms: Duration = duration("draw_90", "90d", description="The same for `draw_90`.")
    instalment_ms: Duration = duration(
        "instalment",
        "30d",
        description="The time between instalments. `mob3` matures after three of these and `overdue_after`.",
    )
    overdue_after_ms: Duration = duration(
        "overdue_after", "30d", description="How long an instalment goes unpaid before it is reported as overdue."
    )
    horizon: int = Field(
        6,
        ge=1,
        le=120,
        description="A loan that is overdue by this instalment is a default. 12 gives a target `mob12`.",
    )
    days_past_due: int | None = Field(
        None,
        ge=1,
        le=3650,
        description="Only an `overdue` whose attribute `days_past_due` is at least this is a default. "
        "Labels then wait this long, in place of `overdue_after`.",
    )

    @property
    def wait_ms(self) -> int:
        """How long after an instalment is due its default is known."""
        return self.overdue_after_ms if self.days_past_due is None else self.days_past_due * DAY_MS

    @model_validator(mode="after")
    def _check_horizons(self) -> Self:
        if not (self.dropoff_horizon_ms and self.draw_30_ms and self.instalment_ms):
            raise ValueError("dropoff_horizon, draw_30 and instalment must be longer than 0")
        if self.draw_30_ms > self.draw_90_ms:
            raise ValueError("draw_30 must not be longer than draw_90")
        return self
