"""The sections of `[policy]` that decide applications: cut-offs, knock-outs, bands and the random cell."""

from typing import Annotated, Literal, Self

from pydantic import BeforeValidator, Field, model_validator

from lendstream.config.section import Section, optional
from lendstream.events.outputs import Decision, Probability
from lendstream.events.values import Scalar

# A bare number or boolean in the file is an expression too.
Terms = dict[str, Annotated[str, BeforeValidator(lambda term: str(term) if isinstance(term, int | float) else term)]]


class Cutoffs(Section):
    """Limits on `p_default`. Between the two, an application is referred."""

    approve_below: Probability = Field(description="Approve if `p_default` is below this.")
    decline_from: Probability = Field(description="Decline if `p_default` is this or more.")

    @model_validator(mode="after")
    def _check_order(self) -> Self:
        if self.approve_below > self.decline_from:
            raise ValueError("approve_below is above decline_from; swap them")
        return self


class Knockout(Section):
    """Declines or refers, whatever the model says: on an expression, or on one attribute or feature."""

    attribute: str | None = Field(None, description="The application's field to test. Give this or `feature`.")
    feature: str | None = Field(None, description="The feature to test.")
    below: float | None = Field(None, description="Applies if the value is below this.")
    above: float | None = Field(None, description="Applies if the value is above this.")
    one_of: list[Scalar] = Field(
        default_factory=list, description="Applies if the value is one of these, in any spelling."
    )
    decision: Literal["decline", "refer"] = Field("decline", description="The decision where the rule applies.")
    when: str | None = optional(None, "An expression, in place of a field or a feature. If it is unknown, it refers.")

    @model_validator(mode="after")
    def _check_complete(self) -> Self:
        if [self.when, self.attribute, self.feature].count(None) != 2:
            raise ValueError("give one of `when`, `attribute` and `feature`")
        compares = self.below is not None or self.above is not None or bool(self.one_of)
        if self.when is None and not compares:
            raise ValueError("give `below`, `above` or `one_of`")
        if self.when is not None and compares:
            raise ValueError("`when` takes no `below`, `above` or `one_of`; write the comparison into it")
        return self


class Band(Section):
    """One row of the decision table."""

    name: str | None = Field(None, min_length=1, description='What `rule` calls it. By default "band 1" and so on.')
    when: str | None = Field(
        None, description="An expression. If it is unknown, the band refers. Without one, the band takes all others."
    )
    decision: Decision = Field(description="The decision where the band matches.")
    terms: Terms = Field({}, description="An expression for each term. If one is unknown, the band refers.")


class Explore(Section):
    """The random cell: a few loans above the cut-off, to learn how those whom the model declines would fare."""

    share: Probability = Field(description="The share of those declined for their score who are approved instead.")
    below: Probability = Field(description="Only if `p_default` is below this.")
    terms: Terms | None = Field(None, description="Their terms. By default, those of the last band that approves.")
    salt: str = Field("lendstream", description="Another salt draws other people. Set your own, and keep it secret.")
