"""Real logs are imported, trained on and replayed, and both hosts give the same outputs."""

import json
from pathlib import Path

import pytest

from tests.support.kafka import kafka_arguments
from tests.support.workers import committed, wait_until_processed

pytestmark = pytest.mark.kafka
MAPPINGS = Path(__file__).parents[2] / "examples" / "mappings"


@pytest.mark.parametrize(
    ("name", "worker_first", "least"),
    [("berka", False, {"credit-scores": 682}), ("bpic2012", True, {"credit-scores": 9000, "dropoff-scores": 100_000})],
)
def test_public_logs(name, worker_first, least, public_data, lendstream, kafka_settings, start_worker, tmp_path):
    history, bundle, outputs = tmp_path / "history", tmp_path / "bundle", tmp_path / "outputs"
    lendstream("import", MAPPINGS / f"{name}.toml", "--data", public_data, "--out", history)
    lendstream("train", history, "--out", bundle)
    lendstream("replay", history, "--bundle", bundle, "--out", outputs)

    worker = start_worker(kafka_settings, bundle).wait_until_ready() if worker_first else None
    lendstream("replay", history, *kafka_arguments(kafka_settings))
    wait_until_processed(kafka_settings, worker or start_worker(kafka_settings, bundle))

    for topic in "credit-scores", "dropoff-scores", "interventions", "dead-letters":
        in_process = sorted((outputs / f"{topic}.jsonl").read_bytes().splitlines())
        assert sorted(record.value for record in committed(kafka_settings, topic)) == in_process
        assert len(in_process) >= least.get(topic, 0)
    score = json.loads((outputs / "credit-scores.jsonl").read_bytes().splitlines()[-1])
    assert 0 < score["p_default" if name == "berka" else "p_approve"] < 1
