import json
import re
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest
from kafka import TopicPartition
from kafka.admin import ConfigResource, ConfigResourceType

from lendstream.events.encoding import output_id
from lendstream.events.partitioning import partition_of
from lendstream.services.gateway.index import CACHE_BYTES
from lendstream.streams.connecting import open_admin
from lendstream.streams.reading import Reader
from lendstream.times import DAY_MS, HOUR_MS, MINUTE_MS, now_ms
from tests.support.kafka import eventually, fresh_prefix, produce, records_of, transactions
from tests.support.messages import credit_score, event
from tests.support.services import running
from tests.support.workers import WorkerProcess, committed, wait_until_processed, write_feature_bundle

pytestmark = [pytest.mark.kafka, pytest.mark.xdist_group("gateway")]
LOGINS = {"logins": {"aggregate": "count", "window": "1d", "where": {"action": "login"}}}


def application(name, **fields):
    return event(f"apply-{name}", f"u-{name}", application_id=name) | fields


def login(name, number=0):
    return event(f"login-{name}-{number}", f"u-{name}", action="login", time=now_ms() - HOUR_MS)


def client_of(gateway):
    return httpx.Client(base_url=gateway.url, timeout=90)


@pytest.fixture(scope="module")
def logins_bundle(tmp_path_factory):
    return write_feature_bundle(tmp_path_factory.mktemp("gateway") / "bundle", LOGINS)


@pytest.fixture(scope="module")
def settings(broker):
    with fresh_prefix(broker, partitions=2) as settings:
        yield settings


@pytest.fixture(scope="module")
def client(settings, logins_bundle):
    worker = WorkerProcess(settings, logins_bundle, logins_bundle.with_name("state"))
    try:
        with running("gateway", settings, "--wait", "60") as gateway, client_of(gateway) as client:
            yield client
    finally:
        worker.kill()


def published(settings, topic, name):
    return [record for record in records_of(settings, topic) if record.key == f"u-{name}".encode()]


def versions(settings, name):
    return [json.loads(record.value)["attributes"] for record in published(settings, "applications", name)]


def patch(client, name, query="", **attributes):
    return client.patch(f"/applications/{name}{query}", json={"attributes": attributes})


def test_the_final_decision_is_shown_beside_the_score(client):
    score = client.post("/applications", json=application("fay")).json()
    said = {"decided_by": "underwriter 7", "reason": "payslip checked"}
    outcomes = [
        event("second", "u-fay", application_id="fay", outcome="approved", attributes=said, time=now_ms()),
        event("first", "u-fay", application_id="fay", outcome="rejected", time=now_ms() - MINUTE_MS),
        event("strangers", "u-other", application_id="fay", outcome="rejected", time=now_ms() + 1),
    ]
    client.post("/events", json={"outcomes": outcomes})

    answer = client.get("/applications/fay").json()

    final = answer.pop("final_decision")
    assert final == {"outcome": "approved", "time": final["time"], "override": False, **said}
    assert answer == score


def test_an_application_is_answered_with_its_committed_score(client, settings):
    accepted = client.post("/events", json={"activity": [login("ann", 1), login("ann", 2)]})
    assert (accepted.status_code, accepted.json()) == (202, {"accepted": 2})
    answer = client.post("/applications", json=application("ann"))

    assert (answer.status_code, answer.json()["features"]) == (200, {"logins": 2})
    assert [record.value for record in published(settings, "credit-scores", "ann")] == [answer.content]
    assert {record.partition for record in published(settings, "activity", "ann")} == {partition_of(b"u-ann", 2)}


def test_a_retry_or_a_get_gives_the_same_score_and_other_content_is_a_conflict(client, settings):
    name = "2027/1 ž?#"
    first = client.post("/applications", json=application(name, attributes={"amount": 900, "term": 6}))
    retry = application(name, event_id="new", attributes={"Term": "6", "amount": 900.0, "income": None})
    assert client.post("/applications", json=retry).content == first.content
    assert client.get("/applications/2027%2F1%20%C5%BE%3F%23").content == first.content

    for other in (retry | {"attributes": {"amount": 9000}}, retry | {"applicant_id": "someone else"}):
        assert client.post("/applications", json=other).status_code == 409
    assert len(published(settings, "applications", name)) == 1
    assert client.get("/applications/never-sent").status_code == 404


def test_a_patch_gives_the_next_revision_which_then_stands(client, settings):
    sent = application("pat", attributes={"amount": 900, "Income": 1, "note": "x"}, time=now_ms() + MINUTE_MS)
    first = client.post("/applications", json=sent).json()
    second = patch(client, "pat", income=2100, bureau_score=700, note=None)

    assert (first["revision"], second.json()["revision"]) == (1, 2)
    assert second.json()["time"] > first["time"]
    assert versions(settings, "pat")[1] == {"amount": 900, "Income": 2100, "bureau_score": 700, "note": None}
    assert client.get("/applications/pat").content == second.content
    assert client.post("/applications", json=sent).content == second.content
    assert patch(client, "pat", BUREAU_SCORE="700").content == second.content
    assert patch(client, "pat").content == second.content
    assert len(versions(settings, "pat")) == 2
    assert "PATCH" in client.post("/applications", json=sent | {"attributes": {"amount": 1}}).json()["detail"]
    assert patch(client, "pat", income=1, bureau_score=None, note="x").json()["revision"] == 3


def test_patches_at_once_through_two_gateways_keep_every_field(client, settings):
    client.post("/applications", json=application("busy", attributes={"amount": 900}))
    with running("gateway", settings, "--wait", "60") as gateway, client_of(gateway) as other:
        with ThreadPoolExecutor(8) as pool:
            answers = list(pool.map(lambda n: patch((client, other)[n % 2], "busy", **{f"f{n}": n}), range(8)))
        standing = other.get("/applications/busy?wait=60").json()

    assert [answer.status_code for answer in answers] == [200] * 8
    sent = {
        output_id("credit-scores", "u-busy", event["event_id"]): event["attributes"]
        for event in (json.loads(record.value) for record in published(settings, "applications", "busy"))
    }
    assert [sent[answer.json()["id"]].get(f"f{n}") for n, answer in enumerate(answers)] == list(range(8))
    assert sent[standing["id"]] == {"amount": 900} | {f"f{n}": n for n in range(8)}
    assert standing["revision"] == max(
        json.loads(r.value)["revision"] for r in published(settings, "credit-scores", "busy")
    )


def test_a_retry_mends_a_patch_whose_gateway_died_before_it_could_check(client, settings):
    first = application("torn", attributes={"amount": 900})
    client.post("/applications", json=first)
    patch(client, "torn", income=2100)
    original = published(settings, "applications", "torn")[0]
    header = json.dumps({"names": ["bureau"], "after": [original.partition, original.offset]}).encode()
    blind = application("torn", event_id="blind", attributes={"amount": 900, "bureau": 700})
    options = {"key": original.key, "partition": original.partition, "headers": [("lendstream-patch", header)]}
    produce(settings, "applications", blind, **options)

    assert patch(client, "torn", bureau=700).status_code == 200
    assert versions(settings, "torn")[-1] == {"amount": 900, "income": 2100, "bureau": 700}


@pytest.mark.parametrize(
    ("name", "body", "code", "complaint"),
    [
        ("never-sent", {"attributes": {"a": 1}}, 404, "no application"),
        ("fixed", {"a": 1}, 422, "missing required field `attributes`"),
        ("fixed", {"attributes": {"a": [1]}}, 422, "got `array`"),
        ("fixed", {"attributes": {"a": 1, "A": 2}}, 422, "letter case"),
        ("fixed", {"attributes": {f"f{n}": n for n in range(1000)}}, 422, "too many attributes"),
    ],
)
def test_a_bad_patch_publishes_nothing(client, settings, name, body, code, complaint):
    client.post("/applications", json=application("fixed", attributes={"amount": 900}))
    answer = client.patch(f"/applications/{name}", json=body)
    assert answer.status_code == code
    assert complaint in answer.text
    assert len(versions(settings, "fixed")) == 1


def test_a_reused_event_id_is_refused_and_a_fresh_one_mends_it(client):
    client.post("/applications", json=application("one", applicant_id="u-twice", event_id="17"))
    second = application("two", applicant_id="u-twice", event_id="17")
    refused = client.post("/applications", json=second)
    assert refused.status_code == 422
    assert "event_id" in refused.text
    assert client.post("/applications", json=second | {"event_id": "18"}).status_code == 200
    assert client.get("/applications/one").status_code == 200


def test_overlapping_retries_are_published_once(client, settings):
    retries = [application("eager", event_id=f"try-{number}") for number in range(16)]
    with ThreadPoolExecutor(len(retries)) as pool:
        answers = list(pool.map(lambda retry: client.post("/applications", json=retry), retries))
    assert len({(answer.status_code, answer.content) for answer in answers}) == 1
    assert len(published(settings, "applications", "eager")) == 1


@pytest.mark.parametrize(
    ("path", "body", "code", "complaint"),
    [
        ("/applications", b"{", 422, "truncated"),
        ("/applications", event(), 422, "application_id"),
        ("/applications", application("bad", time=now_ms() + DAY_MS), 422, "ahead of now"),
        ("/applications?wait=nan", application("bad"), 422, "wait"),
        ("/events", [login("bad")], 422, "with any of the keys"),
        ("/events", {"control": []}, 422, "found 'control'"),
        ("/events", {"activity": [login("bad"), event()]}, 422, "activity[1]: Object missing required field `action`"),
        ("/events", {"activity": [{}] * 10_001}, 413, "the limit is 10,000"),
        ("/events", b" " * (2 * 2**20 + 1), 413, "Too Large"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_request_publishes_nothing(client, settings, path, body, code, complaint):
    answer = client.post(path, content=body if isinstance(body, bytes) else json.dumps(body))
    assert (answer.status_code, complaint in answer.text) == (code, True), answer.text
    assert published(settings, "activity", "bad") == published(settings, "applications", "bad") == []


def test_the_workers_refusal_is_passed_on_and_can_be_mended(client):
    for name in ("ann", "bob", "cy", "di"):
        client.post("/applications", json=application(f"clock-{name}"))
    refused = client.post("/applications", json=application("late", time=now_ms() - 30 * DAY_MS))
    assert (refused.status_code, "too old" in refused.text) == (422, True)
    assert client.get("/applications/late").status_code == 422
    assert client.post("/applications", json=application("late")).status_code == 200


def test_an_erased_applicants_score_is_not_served(client):
    assert client.post("/applications", json=application("gone")).status_code == 200
    client.post("/events", json={"applicants": [event("erase", "u-gone", erase=True)]})
    assert client.get("/applications/gone").status_code == 410
    assert patch(client, "gone", income=1).status_code == 410


def test_openapi_is_whole_and_metrics_name_no_application(client):
    client.get("/applications/private-id")
    description = client.get("/openapi.json")
    assert description.json()["paths"].keys() == {"/events", "/applications", "/applications/{application_id}"}
    referenced = set(re.findall(r"#/components/schemas/(\w+)", description.text))
    assert (
        {"Batch", "Application", "AddedFields", "CreditScore"}
        <= referenced
        <= description.json()["components"]["schemas"].keys()
    )

    metrics = client.get("/metrics").text
    assert 'request_duration_seconds_count{code="404",operation="get_score"}' in metrics
    assert "private-id" not in metrics


def test_a_new_gateway_knows_what_the_last_one_took(kafka_settings):
    produce(kafka_settings, "applications", application("old", attributes={"amount": 900}))
    padding = {"note": "x" * 500_000}
    scores = [credit_score(f"s{i}", application_id=f"a{i}", features=padding) for i in range(3)]
    produce(kafka_settings, "credit-scores", *scores, credit_score("again", application_id="a0"))
    # These push all of the above out of the gateway's cache.
    fillers = [application(f"f{i}", attributes=padding) for i in range(CACHE_BYTES // 500_000 + 1)]
    produce(kafka_settings, "applications", *fillers)
    with running("gateway", kafka_settings) as gateway, client_of(gateway) as client:
        pending = client.post("/applications?wait=0", json=application("waiting"))
        assert (pending.status_code, pending.json()) == (202, {"status": "pending", "application_id": "waiting"})
        gateway.process.terminate()
        assert gateway.process.wait() == 0

    with running("gateway", kafka_settings) as gateway, client_of(gateway) as client:
        assert client.get(pending.headers["location"]).json() == pending.json()
        assert client.get("/applications/a0").json() == scores[0]
        assert patch(client, "old", "?wait=0", income=2100).status_code == 202
    assert versions(kafka_settings, "old") == [{"amount": 900, "income": 2100}]


def test_a_patch_is_not_confirmed_while_an_open_transaction_hides_what_precedes_it(kafka_settings):
    name = next(name for name in "abcdefgh" if partition_of(f"u-{name}".encode(), 2) == 0)
    with running("gateway", kafka_settings, "--wait", "0") as gateway, client_of(gateway) as client:
        client.post("/applications", json=application(name, attributes={"amount": 900}))
        with transactions(kafka_settings) as write:
            write("applications", application("unrelated"), end=None)
            assert patch(client, name, income=2100).status_code == 503


def test_an_application_that_the_gateway_has_forgotten_is_refused_and_not_left_pending(
    kafka_settings, logins_bundle, start_worker
):
    settings, first = kafka_settings, application("forgotten", attributes={"amount": 900}, time=now_ms() - 2 * HOUR_MS)
    produce(settings, "applications", first, key=b"u-forgotten", partition=partition_of(b"u-forgotten", 2))
    wait_until_processed(settings, start_worker(settings, logins_bundle))
    assert len(committed(settings, "credit-scores")) == 1
    with open_admin(settings) as admin, Reader(settings, ["applications", "credit-scores"]) as reader:
        admin.delete_records({TopicPartition(*place): end for place, end in reader.ends().items()})
    with running("gateway", settings, "--memory", "1h", "--wait", "60") as gateway, client_of(gateway) as forgetful:
        for again in (first, first | {"event_id": "again", "time": now_ms()}):
            answer = forgetful.post("/applications", json=again)
            assert answer.status_code == 422
            assert "already scored: revision 1" in answer.text
    assert not published(settings, "credit-scores", "forgotten")


def test_a_failed_write_does_not_spoil_the_next(kafka_settings):
    limit = ConfigResource(ConfigResourceType.TOPIC, kafka_settings.topic("activity"), {"max.message.bytes": "1000"})
    small, large = {"activity": [login("ann")]}, {"activity": [login("ann") | {"attributes": {"note": "x" * 2000}}]}
    with running("gateway", kafka_settings) as gateway, client_of(gateway) as client:
        assert client.post("/events", json=small).status_code == 202
        with open_admin(kafka_settings) as admin:
            admin.alter_configs([limit])
        eventually(lambda: client.post("/events", json=large).status_code == 503)
        # The refused batch left a gap in the producer's sequence numbers for this partition.
        assert client.post("/events", json=small).status_code == 202


def test_no_application_is_lost_or_scored_twice_through_a_failover(kafka_settings, logins_bundle, start_worker):
    workers = [start_worker(kafka_settings, logins_bundle, "--session-timeout", 3, name=name) for name in "ab"]
    names = [f"n{i}" for i in range(60)]
    with running("gateway", kafka_settings) as gateway, client_of(gateway) as client, ThreadPoolExecutor(8) as pool:
        for worker in workers:
            worker.wait_until_ready()
        client.post("/events", json={"activity": [login(name) for name in names]})

        def apply(name):
            if name == names[20]:
                workers[0].kill()
            return client.post("/applications?wait=0.2", json=application(name))

        firsts = list(pool.map(apply, names))
        retries = list(pool.map(lambda name: client.post("/applications?wait=60", json=application(name)), names))

    assert {first.status_code for first in firsts} == {200, 202}
    assert all(
        first.content == retry.content for first, retry in zip(firsts, retries, strict=True) if first.status_code == 200
    )
    assert [retry.json()["features"] for retry in retries] == [{"logins": 1}] * len(names)
    scores = [record.value for record in committed(kafka_settings, "credit-scores")]
    assert sorted(scores) == sorted(retry.content for retry in retries)
