"""Imported once by the process that workers and services are forked from."""

import lendstream.cli
import lendstream.http_server
import lendstream.models.credit.credit_scorer
import lendstream.models.dropoff.dropoff_scorer
import lendstream.services.dispatcher.service
import lendstream.services.gateway.api
import lendstream.services.recorder.service
import lendstream.streams.worker.scoring  # noqa: F401
from lendstream.config.features import FeatureSet
from lendstream.features.online.window_store import WindowStore

WindowStore(FeatureSet({}), "applicant_id")
