"""Imported once by the process that workers are forked from."""

import lendstream.cli
import lendstream.models.credit.scorer
import lendstream.models.dropoff.scorer
import lendstream.streams.worker.main  # noqa: F401
from lendstream.config.features import FeatureSet
from lendstream.features.online.window_store import WindowStore

WindowStore(FeatureSet({}), "applicant_id")
