"""A sound application, respelt, scores the same. Broken, it is referred or refused. This holds on every way in."""

import base64
import json
import random
import statistics
import uuid
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import httpx
import pytest

from lendstream.config import load_config
from lendstream.engine.policy.assessment import Assessor, Case
from lendstream.history.reader import History
from lendstream.models.bundle import Bundle
from lendstream.simulator.kafka_replay import publish_history
from lendstream.simulator.local_replay import replay_outputs
from lendstream.streams.publishing import open_publisher
from tests.support.histories import whole_since_yesterday
from tests.support.kafka import as_bytes, fresh_prefix, records_of
from tests.support.messages import event
from tests.support.services import running
from tests.support.spellings import break_one, model_fields, respell
from tests.support.workers import WorkerProcess, wait_until

pytestmark = [pytest.mark.kafka, pytest.mark.xdist_group("safe-input")]

SEED, APPLICATIONS, VARIANTS = 15, 12, 4
HOSTS = pytest.mark.parametrize("host", ["gateway", "kafka", "in process"])
# Each variant is another person's, and people who shared these would be a fraud ring.
ENTITY_FIELDS = ("device_id", "phone", "bank_account")
REFUSED = "refused"


class Variant(NamedTuple):
    """The `kind` is sound, respelt, broken or invalid. `original` numbers the sound application that it came from."""

    kind: str
    original: int
    attributes: dict
    broken_field: str | None = None


@pytest.fixture(scope="module")
def variants(bundle, history):
    loaded, opened, rng = Bundle.load(bundle), History.open(history), random.Random(SEED)
    ids = opened.scan("applications", ()).select("application_id").collect().to_series().sort().to_list()
    assessor, fields = Assessor(loaded, load_config(None)), model_fields(loaded)
    samples = (opened.submissions(one)[0].attributes for one in rng.sample(ids, APPLICATIONS))
    found = []
    for number, sent in enumerate(samples):
        sound = {name: value for name, value in sent.items() if name not in ENTITY_FIELDS}
        assert not assessor.assess([Case(sound, {})])[0].input_issues
        found.append(Variant("sound", number, sound))
        found.append(Variant("invalid", number, sound | {rng.choice(fields): rng.choice([[1], {"value": 1}, 2**60])}))
        for _ in range(VARIANTS):
            found.append(Variant("respelt", number, respell(rng, sound, loaded.profile)))
            broken = break_one(rng, sound, loaded.profile, fields)
            found.append(Variant("broken", number, broken.attributes, broken.field))
    return found


def as_events(variants):
    names = [uuid.uuid4().hex for _ in variants]
    return [
        event(name, name, application_id=name, attributes=variant.attributes)
        for name, variant in zip(names, variants, strict=True)
    ]


def answers_among(events, scores, letters):
    """Each event's score, `REFUSED`, or None."""
    found = {score["application_id"]: score for score in map(json.loads, scores)}
    for letter in map(json.loads, letters):
        found[json.loads(base64.b64decode(letter["original"]))["application_id"]] = REFUSED
    return [found.get(each["application_id"]) for each in events]


def in_process(events, bundle, config_file, folder):
    outputs = {"credit-scores": [], "dead-letters": []}
    for result in replay_outputs(
        whole_since_yesterday(folder, applications=events), Bundle.load(bundle), load_config(config_file)
    ):
        for (topic, _), records in result.outputs.items():
            outputs.get(topic, []).extend(value for _, value in records)
    return answers_among(events, *outputs.values())


def through_kafka(events, settings):
    with open_publisher(settings) as publisher:
        publisher.send("applications", [(each["applicant_id"], as_bytes(each)) for each in events])

    def all_answered():
        topics = ([record.value for record in records_of(settings, name)] for name in ("credit-scores", "dead-letters"))
        return all(answers := answers_among(events, *topics)) and answers

    return wait_until(all_answered, "a score or a dead letter for each application")


def through_gateway(events, url):
    with httpx.Client(base_url=url, timeout=90, trust_env=False) as client, ThreadPoolExecutor(8) as pool:
        answers = pool.map(lambda each: client.post("/applications?wait=60", json=each), events)
        return [REFUSED if answer.status_code == 422 else answer.raise_for_status().json() for answer in answers]


@pytest.fixture(scope="module")
def answers(broker, bundle, variants, tmp_path_factory):
    """By host, the answer to each variant."""
    folder = tmp_path_factory.mktemp("safe-input")
    sound = as_events([variant for variant in variants if variant.kind == "sound"])
    cutoff = statistics.mean(score["p_default"] for score in in_process(sound, bundle, None, folder / "trial"))
    config_file = folder / "policy.toml"
    config_file.write_text(f"[policy.cutoffs]\napprove_below = {cutoff}\ndecline_from = {cutoff}\n")
    with fresh_prefix(broker, partitions=2) as settings:
        worker = WorkerProcess(settings, bundle, folder / "state", "--config", config_file)
        try:
            with running("gateway", settings) as gateway:
                found = {"in process": in_process(as_events(variants), bundle, config_file, folder / "history")}
                worker.wait_until_ready()
                publish_history(whole_since_yesterday(folder / "warm-up"), settings, warm=True)
                found["kafka"] = through_kafka(as_events(variants), settings)
                found["gateway"] = through_gateway(as_events(variants), gateway.url)
        finally:
            worker.kill()
    return found


def of_kind(kind, variants, answers):
    return [(variant, answer) for variant, answer in zip(variants, answers, strict=True) if variant.kind == kind]


def verdict(score):
    reasons = [reason["text"] for reason in score["reasons"]]
    return score["decision"], score["rule"], reasons, score["input_issues"], score["incomplete_features"]


@HOSTS
def test_sound_applications_are_approved_or_declined(host, variants, answers):
    assert {score["decision"] for _, score in of_kind("sound", variants, answers[host])} == {"approve", "decline"}


@HOSTS
def test_a_respelt_application_scores_the_same(host, variants, answers):
    originals = [score for _, score in of_kind("sound", variants, answers["in process"])]
    for variant, score in of_kind("sound", variants, answers[host]) + of_kind("respelt", variants, answers[host]):
        assert score["targets"] == pytest.approx(originals[variant.original]["targets"], abs=1e-6), variant
        assert verdict(score) == verdict(originals[variant.original]), variant


@HOSTS
def test_a_broken_application_is_referred_for_that_field(host, variants, answers):
    for variant, score in of_kind("broken", variants, answers[host]):
        assert score["decision"] == "refer", variant
        assert [issue["field"] for issue in score["input_issues"]] == [variant.broken_field], variant
        assert variant.broken_field in score["rule"], variant


@HOSTS
def test_an_invalid_application_is_refused(host, variants, answers):
    assert [answer for _, answer in of_kind("invalid", variants, answers[host])] == [REFUSED] * APPLICATIONS
