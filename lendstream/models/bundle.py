"""A bundle: the features and the models that one training run made, under one version."""

import shutil
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

from pydantic import BaseModel

from lendstream._util.atomic_write import atomic_write
from lendstream.config.credit import ReasonSettings
from lendstream.config.features import FeatureSet, formula_fields, with_parts
from lendstream.config.labels import LabelSettings
from lendstream.display import Report
from lendstream.errors import UserError
from lendstream.events.topics import APPLICATIONS
from lendstream.events.values import Codes, MissingCodes
from lendstream.history.columns import Kind
from lendstream.models import manifest
from lendstream.models.input_checks import InputProfile
from lendstream.models.reference import Reference

if TYPE_CHECKING:
    from lendstream.models.credit.credit_scorer import CreditScorer
    from lendstream.models.dropoff.dropoff_scorer import DropoffScorer
    from lendstream.models.dropoff.return_model import ReturnModel
    from lendstream.models.frames import Frame

CONTENTS = "contents.json"
REFERENCE = "reference.json"
CREDIT, DROPOFF = "credit", "dropoff"


def bundle_writer(out: Path, overwrite: bool) -> AbstractContextManager[Path]:
    """`atomic_write` for a bundle, which replaces nothing but a bundle."""
    if out.exists() and not (out / manifest.MANIFEST).exists() and (out.is_file() or any(out.iterdir())):
        raise UserError(f"{out} already exists and is not a bundle, so it is never replaced. Name a new folder.")
    return atomic_write(out, overwrite=overwrite, may_hold=(CREDIT, DROPOFF))


class Contents(BaseModel):
    """The layout of `contents.json`."""

    features: FeatureSet
    labels: LabelSettings
    trained: list[str]
    trained_until_ms: int
    notes: list[str]
    summary: dict[str, Any]
    # Format 1 has none of these.
    profile: InputProfile | None = None
    missing: Codes = {}
    activity_fields: dict[str, Kind] = {}


@dataclass(frozen=True, repr=False)
class Bundle:
    """A loaded bundle. `credit` or `dropoff` is None if that model was not trained."""

    version: str
    features: FeatureSet
    credit: "CreditScorer | None" = None
    dropoff: "DropoffScorer | None" = None
    labels: LabelSettings = field(default_factory=LabelSettings)
    path: Path | None = None
    trained_until_ms: int | None = None
    """When the training history ends. Only later events are new to the models."""
    reference: Reference = field(default_factory=Reference)
    notes: list[str] = field(default_factory=list)
    """What training left out, and why."""
    summary: dict[str, Any] = field(default_factory=dict)
    """Each model's headline figures, under `credit` and `dropoff`."""
    profile: InputProfile = field(default_factory=InputProfile)
    """What a sound application looks like."""
    missing: Codes = field(default_factory=dict)
    """The values that stand for "no value", by topic and field."""
    reason_words: ReasonSettings = field(default_factory=ReasonSettings)
    """The wording of reasons that it was trained with."""
    returns: "ReturnModel | None" = None
    """Estimates whether a silent journey will resume. It is trained with the drop-off model, from format 2 on."""
    activity_fields: dict[str, Kind] = field(default_factory=dict)
    """The attributes that activity had in training, which rules on journeys may read."""

    @property
    def model_features(self) -> FeatureSet:
        """The features that the credit model reads, and those that they are computed from."""
        inputs = self.credit.inputs if self.credit else ()
        return with_parts((item.name for item in inputs if item.source == "feature"), self.features)

    @property
    def model_fields(self) -> list[str]:
        """The fields that the credit model reads, itself or through an expression."""
        inputs = self.credit.inputs if self.credit else ()
        own = (item.name for item in inputs if item.source == "field")
        return list(dict.fromkeys([*own, *formula_fields(self.model_features)]))

    @classmethod
    def load(cls, path: Path | str) -> "Bundle":
        """Loads the bundle in a folder. Refuses one that is not a bundle, is damaged, or has a newer format."""
        version = manifest.verify(path := Path(path))
        contents = Contents.model_validate_json((path / CONTENTS).read_bytes())
        credit, dropoff, returns, profile = None, None, None, contents.profile
        if CREDIT in contents.trained:
            from lendstream.models.credit.credit_scorer import CreditScorer
            from lendstream.models.profiling import profile_of_inputs

            credit = CreditScorer.load(path / CREDIT, MissingCodes(contents.missing.get(APPLICATIONS, {})))
            profile = profile or profile_of_inputs(credit.inputs, contents.summary[CREDIT]["applications"])
        if DROPOFF in contents.trained:
            from lendstream.models.dropoff.dropoff_scorer import DropoffScorer
            from lendstream.models.dropoff.return_model import ReturnModel

            dropoff, returns = DropoffScorer.load(path / DROPOFF), ReturnModel.load(path / DROPOFF)
        return cls(
            version=version,
            features=contents.features,
            credit=credit,
            dropoff=dropoff,
            labels=contents.labels,
            path=path,
            trained_until_ms=contents.trained_until_ms,
            reference=Reference.model_validate_json((path / REFERENCE).read_bytes()),
            notes=contents.notes,
            summary=contents.summary,
            profile=profile or InputProfile(),
            missing=contents.missing,
            reason_words=credit.description.words if credit else ReasonSettings(),
            returns=returns,
            activity_fields=contents.activity_fields,
        )

    def save(self, path: Path | str, *, overwrite: bool = False) -> None:
        """Copies the bundle to a folder."""
        assert self.path
        with bundle_writer(Path(path), overwrite) as draft:
            shutil.copytree(self.path, draft)

    def score(self, frame: "Frame", *, reasons: bool = False) -> "Frame":
        """Scores a Polars or pandas frame as the worker would, and gives a row for each row, in order.

        The frame needs a column for each field and velocity feature that the model reads, as in `training_table`.
        The result has `p_approve`, `p_draw`, `p_default`, `points`, a probability for each target, `input_issues`,
        and `reasons` if they are asked for. To decide under a policy too, use `assess`.

        >>> table = ls.training_table("history").head(1).with_columns(income=pl.lit("9,000"))
        >>> ls.Bundle.load("bundle").score(table)["input_issues"].to_list()
        [[{'field': 'income', 'problem': 'not a number'}]]
        """
        from lendstream.models.frame_scoring import score_frame

        scores: Frame = score_frame(self, frame, reasons)
        return scores

    @property
    def report(self) -> Report:
        assert self.path
        return Report((self.path / manifest.REPORT).read_text(encoding="utf-8"))

    def __repr__(self) -> str:
        return f"<Bundle {self.version}: {len(self.features)} features; models: {', '.join(self.summary) or 'none'}>"

    def _repr_html_(self) -> str:
        return self.report._repr_html_()


def as_bundle(bundle: Bundle | Path | str) -> Bundle:
    return bundle if isinstance(bundle, Bundle) else Bundle.load(bundle)
