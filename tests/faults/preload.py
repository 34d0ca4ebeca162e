"""Imported once by the process that workers are forked from."""

import lendstream.cli
import lendstream.http_server
import lendstream.models.credit.credit_scorer
import lendstream.models.dropoff.dropoff_scorer
import lendstream.streams.worker.scoring  # noqa: F401
from lendstream.config.features import FeatureSet
from lendstream.features.online.window_store import WindowStore

WindowStore(FeatureSet({}), "applicant_id")
