"""What a bundle stores about the credit model, beside its two graphs."""

from pydantic import BaseModel

from lendstream.models.credit.encoder import Input
from lendstream.models.credit.reasons import Wording
from lendstream.models.credit.targets import Stages

DESCRIPTION, TREES, BLEND = "model.json", "trees.onnx", "blend.onnx"


class Description(BaseModel):
    name: str
    stages: Stages
    inputs: list[Input]
    wordings: list[Wording]
    """One for each input; none if default was not trained."""
    usual_effects: list[list[float]]
    """What each input usually adds to the log-odds of default, by its bin. It only picks which reasons to try."""
