"""Quix Streams, exactly once. Arguments: broker, prefix, state folder, commit interval in seconds."""

import sys

from quixstreams import Application

from benchmarks.stream.peers.light_job import score

broker, prefix, folder, interval = sys.argv[1:]
app = Application(
    broker_address=broker,
    consumer_group=f"{prefix}.workers",
    auto_offset_reset="earliest",
    processing_guarantee="exactly-once",
    commit_interval=float(interval),
    consumer_poll_timeout=min(float(interval), 0.1),
    consumer_extra_config={"fetch.wait.max.ms": 10, "fetch.queue.backoff.ms": 10},
    # Outputs are visible only at the commit, which flushes them, so lingering costs no latency.
    producer_extra_config={"linger.ms": 200},
    state_dir=folder,
    loglevel="WARNING",
)


def light_job(message, state):
    hidden, output = score(message, state.get_bytes("hidden"))
    state.set_bytes("hidden", hidden)
    return output


activity = app.topic(f"{prefix}.activity", value_deserializer="bytes")
app.dataframe(activity).apply(light_job, stateful=True).to_topic(app.topic(f"{prefix}.dropoff-scores"))
app.run()
