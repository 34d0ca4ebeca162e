"""The config file. Every section and key is optional."""

import tomllib
from pathlib import Path
from typing import TypeVar

from pydantic import BaseModel, ValidationError

from lendstream.config.credit import CreditSettings
from lendstream.config.dropoff import DropoffSettings
from lendstream.config.engine import EngineSettings
from lendstream.config.features import FeatureSet
from lendstream.config.labels import LabelSettings
from lendstream.config.policy import Policy
from lendstream.config.section import Section
from lendstream.errors import UserError, describe_invalid

Model = TypeVar("Model", bound=BaseModel)


class Config(Section):
    # None derives a feature set from the history.
    features: FeatureSet | None = None
    labels: LabelSettings = LabelSettings()
    credit: CreditSettings = CreditSettings()
    dropoff: DropoffSettings = DropoffSettings()
    engine: EngineSettings = EngineSettings()
    policy: Policy = Policy()


def read_toml(path: Path, schema: type[Model]) -> Model:
    try:
        return schema.model_validate(tomllib.loads(path.read_text(encoding="utf-8-sig")))
    except UnicodeDecodeError as error:
        raise UserError(f"{path} is not UTF-8 text (byte {error.start}). Save it as UTF-8.") from None
    except tomllib.TOMLDecodeError as error:
        raise UserError(f"{path} is not valid TOML: {error}") from None
    except ValidationError as error:
        raise UserError(f"{path}: {describe_invalid(error)}") from None


def load_config(path: Path | None) -> Config:
    return Config() if path is None else read_toml(path, Config)
