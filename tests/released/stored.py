"""Reads the fixtures, puts their records back on Kafka, and compares answers with the released ones."""

import io
import json
import zipfile
from pathlib import Path

import msgspec
import pytest

from tests.support.engines import Record
from tests.support.kafka import open_producer

ARCHIVE = Path(__file__).with_name("afcddbc.tar.xz")
CONFIG_FILE = Path(__file__).with_name("lendstream.toml")
INPUTS = ("activity", "applications", "outcomes", "applicants")
SOURCES = (*INPUTS, "control", "exchange")
OUTPUTS = ("credit-scores", "dropoff-scores", "interventions", "dead-letters", "shadow-scores")
ORIGIN_KEY = b"\0origin"
# The models run in single precision, whose last digits differ between processors and between batch sizes.
MODEL_TOLERANCE = 1e-4
# Windows are in double precision, where a single lost event shows.
WINDOW_TOLERANCE = 1e-9


def expected(released, name):
    return json.loads((released / "expected" / f"{name}.json").read_text())


class Snapshot:
    """The topics at one moment. `logs` has the records of each (topic, partition), and `now` the wall clock."""

    def __init__(self, released, name):
        content = msgspec.msgpack.decode((released / f"{name}.msgpack").read_bytes())
        self._released, self.now = released, content["now"]
        self._ends = {(log["topic"], log["partition"]): log["end"] for log in content["logs"]}
        self.logs = {
            (log["topic"], log["partition"]): [
                Record(*fields, headers=list(map(tuple, headers))) for *fields, headers in log["records"]
            ]
            for log in content["logs"]
        }

    def state(self, partition):
        """What restoring that partition of the changelog gives."""
        latest = {record.key: record.value for record in self.logs["changelog", partition]}
        return {key: value for key, value in latest.items() if value is not None}

    def publish(self, settings, topics, origin=None):
        """Writes each record at its old offset. The record before a transaction's marker stands in for the marker."""
        with open_producer(settings) as producer:
            sent = []
            for (topic, partition), records in self.logs.items():
                at_offset, record = {record.offset: record for record in records}, None
                for offset in range(self._ends[topic, partition] if topic in topics else 0):
                    record = at_offset.get(offset, record)
                    value = origin if record.key == ORIGIN_KEY else record.value
                    if topic == "bundles":
                        value = self._packed(record.key.decode())
                    sent.append(producer.send(settings.topic(topic), value, record.key, record.headers, partition))
            for future in sent:
                future.get(60)

    def _packed(self, version):
        folder, packed = self._released / "recorded" / "bundles" / version, io.BytesIO()
        with zipfile.ZipFile(packed, "w", zipfile.ZIP_DEFLATED) as archive:
            for path in sorted(folder.rglob("*")):
                archive.write(path, path.relative_to(folder))
        return packed.getvalue()


def assert_as_released(found, wanted, place="the answer", tolerance=MODEL_TOLERANCE):
    """Numbers must be close, and all else equal. Fields that the release did not have are ignored."""
    if isinstance(wanted, dict):
        for name, value in wanted.items():
            assert name in found, f"{place} lacks {name}"
            assert_as_released(found[name], value, f"{place}[{name!r}]", tolerance)
    elif isinstance(wanted, list):
        assert len(found) == len(wanted), place
        for index, (one, other) in enumerate(zip(found, wanted, strict=True)):
            assert_as_released(one, other, f"{place}[{index}]", tolerance)
    elif isinstance(wanted, float):
        assert found == pytest.approx(wanted, rel=tolerance, abs=tolerance), place
    else:
        assert found == wanted, place


def assert_same_outputs(found, wanted):
    """Both map each output topic to its messages, in any order."""
    for topic in OUTPUTS:
        ours, theirs = (sorted(each.get(topic, []), key=lambda output: output["id"]) for each in (found, wanted))
        assert list(map(_subject, ours)) == list(map(_subject, theirs)), topic
        for one, other in zip(ours, theirs, strict=True):
            # The policy's version is a hash of settings that later releases add to.
            left_out = ["policy"]
            if other.get("incomplete_features"):
                left_out += ["incomplete_features", "decision", "rule", "reasons"]
            kept = {name: value for name, value in other.items() if name not in left_out}
            if "reasons" in kept and other.get("rule", "").startswith("shared_device:"):
                # The knock-out now comes before the model's reasons.
                others = [reason for reason in other["reasons"] if reason["feature"] != "device_people_30d"]
                kept["reasons"] = [{"code": "shared_device"}, *others][:4]
            place = f"{topic} of {other['application_id']}"
            assert_as_released(one, kept, place)
            if "features" in other:
                assert_as_released(one["features"], other["features"], place, WINDOW_TOLERANCE)


def _subject(output):
    return output["application_id"], output["time"], output["id"]
