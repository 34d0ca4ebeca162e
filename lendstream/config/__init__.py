"""The config file. Every section and key is optional."""

import hashlib
import re
import tomllib
import unicodedata
from functools import cached_property
from pathlib import Path
from typing import Self, TypeVar

from pydantic import BaseModel, Field, ValidationError, model_validator

from lendstream._util.progress import notice
from lendstream.config.credit import CreditSettings, ReasonSettings
from lendstream.config.dropoff import DropoffSettings
from lendstream.config.engine import EngineSettings
from lendstream.config.features import FeatureSet
from lendstream.config.fields import FieldSections
from lendstream.config.labels import LabelSettings
from lendstream.config.policy import Policy
from lendstream.config.profit import ProfitSettings
from lendstream.config.protected_rules import check_rules
from lendstream.config.section import Section
from lendstream.errors import UserError, describe_invalid

Model = TypeVar("Model", bound=BaseModel)


class ServingConfig(Section):
    """The sections that decide what workers do with a bundle. They are part of the deployment."""

    fields: FieldSections = Field(
        default_factory=dict,
        description="How one field of the applications is read and checked. This overrides what training learnt.",
    )
    engine: EngineSettings = Field(EngineSettings(), description="How long the engine waits and remembers.")
    policy: Policy = Field(Policy(), description="Decisions, intervention rules and the checks before a contact.")
    credit: ReasonSettings = Field(ReasonSettings(), description="How reasons are worded.")

    @cached_property
    def policy_version(self) -> str:
        """The `policy` of every output. Field settings change decisions, so they count too."""
        if not self.fields:
            return self.policy.version
        return hashlib.sha256(self.model_dump_json(include={"fields", "policy"}).encode()).hexdigest()[:12]


class Config(ServingConfig):
    features: FeatureSet | None = Field(
        None, description="A feature to train with. With none, a set is derived from the history."
    )
    labels: LabelSettings = Field(LabelSettings(), description="When an outcome counts as known.")
    credit: CreditSettings = Field(
        CreditSettings(), description="How the credit model is trained, and what no model may read."
    )
    dropoff: DropoffSettings = Field(DropoffSettings(), description="How the drop-off model is trained.")
    profit: ProfitSettings = Field(ProfitSettings(), description="What a loan earns and loses, for reports.")

    @model_validator(mode="after")
    def _check_protected(self) -> Self:
        check_rules(self.policy, self.features or {}, self.credit)
        return self


def read_toml(path: Path, schema: type[Model]) -> Model:
    try:
        text = path.read_text(encoding="utf-8-sig")
        return schema.model_validate(tomllib.loads(text))
    except UnicodeDecodeError as error:
        raise UserError(f"{path} is not UTF-8 text (byte {error.start}). Save it as UTF-8.") from None
    except tomllib.TOMLDecodeError as error:
        raise UserError(f"{path} is not valid TOML: {error}.{_explain_line(text, error)}") from None
    except ValidationError as error:
        raise UserError(f"{path}: {describe_invalid(error)}") from None


def _explain_line(text: str, error: tomllib.TOMLDecodeError) -> str:
    if not (place := re.search(r"at line ([0-9]+), column ([0-9]+)\)$", str(error))):
        return ""
    line, column = text.split("\n")[int(place[1]) - 1], int(place[2])
    found = f" Found: {line:.200}"
    # These look right in an editor: a no-break space, a curly quote, a Windows path.
    if not (character := line[column - 1 : column]).isascii():
        return (
            f"{found}\nThat column holds a {unicodedata.name(character, 'special character')}. Type it as plain text."
        )
    if "\\" in line[:column]:
        return f"{found}\nIn double quotes, \\ starts an escape. Write a path with /, or in single quotes."
    return found


def load_config(path: Path | None) -> Config:
    config = Config() if path is None else read_toml(path, Config)
    if path is not None and not config.model_fields_set:
        notice(f"{path} has no settings, so the defaults apply.")
    return config
