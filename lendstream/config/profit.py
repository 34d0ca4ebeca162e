"""The `[profit]` section: what a loan earns and loses, for the report and `backtest`. It changes no decision."""

from pydantic import Field

from lendstream.config.section import Section


class ProfitSettings(Section):
    margin: float | None = Field(
        None, gt=0, description="What a loan that does not default earns, as a share of its amount. It turns profit on."
    )
    loss_rate: float = Field(1.0, gt=0, le=2, description="What a loan that defaults loses, as a share of its amount.")
    amount: str = Field("amount", description="The field that holds it. If no application has it, each loan is 1.")
