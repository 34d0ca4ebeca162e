"""Imported once by the process that workers are forked from."""

import lendstream.cli
import lendstream.models.credit.scorer
import lendstream.models.dropoff.scorer
import lendstream.streams.worker.main  # noqa: F401
from lendstream.config.features import FeatureSet
from lendstream.features.tape import Tapes

Tapes(FeatureSet({}), "applicant_id")
