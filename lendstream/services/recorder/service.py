"""Runs the recorder's rounds, with its metrics."""

import asyncio
import logging
from contextlib import AsyncExitStack

from prometheus_client import CollectorRegistry, Counter, Gauge

from lendstream.http_server import Listener, probes, serving
from lendstream.services.recorder.recorder import TABLE_TOPICS, Recorder
from lendstream.streams.connecting import KafkaUnavailableError
from lendstream.times import MINUTE_MS, now_ms

_STALE_AFTER_MS = 15 * MINUTE_MS

log = logging.getLogger(__name__)


async def record(recorder: Recorder, every_s: float | None, listener: Listener | None) -> None:
    """Until cancelled or, with no `every_s`, for one round."""
    registry = CollectorRegistry()
    recorded = Counter("lendstream_recorded_records", "Written to the history.", ["topic"], registry=registry)
    until = Gauge("lendstream_recorded_until_timestamp_seconds", "All that came before is on disk.", registry=registry)
    until.set_function(lambda: recorder.recorded_until_ms / 1000)
    pending = Gauge("lendstream_recorder_pending_erasures", "People whose rows are still on disk.", registry=registry)
    pending.set_function(lambda: len(recorder.journal.entry.pending_erasures))

    def is_healthy() -> bool:
        return now_ms() - recorder.progressed_at_ms < _STALE_AFTER_MS + (every_s or 0) * 1000

    async with AsyncExitStack() as stack:
        if listener:
            url = await stack.enter_async_context(serving(probes(registry, is_healthy), listener))
            log.info("Metrics are at %s/metrics.", url)
        log.info("Recording into %s.%s", recorder.journal.folder, " Ctrl-C stops." if every_s else "")
        while True:
            await _one_round(recorder, outlast_outages=every_s is not None)
            for topic in TABLE_TOPICS:
                recorded.labels(topic).inc(recorder.recorded.pop(topic, 0))
            if every_s is None:
                return
            await asyncio.sleep(every_s)


async def _one_round(recorder: Recorder, outlast_outages: bool) -> None:
    round_ = asyncio.ensure_future(asyncio.to_thread(recorder.record_round))
    try:
        await asyncio.shield(round_)
    except asyncio.CancelledError:
        recorder.stopping.set()
        await asyncio.wait([round_])
        raise
    except KafkaUnavailableError as error:
        if not outlast_outages:
            raise
        log.warning("Waiting for Kafka: %s", error)
