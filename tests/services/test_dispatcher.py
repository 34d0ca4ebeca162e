import json
import threading
import time
from itertools import islice

import httpx
import pytest
from standardwebhooks import Webhook as Verifier

from lendstream.cli import main
from lendstream.events import DeadLetter, Intervention
from lendstream.history.reader import History
from lendstream.simulator.kafka_replay import publish_history
from lendstream.streams.dead_letters import resubmit
from lendstream.streams.publishing import open_publisher
from lendstream.streams.subscriber import Subscriber
from lendstream.times import SECOND_MS, format_time, now_ms
from tests.support.kafka import as_bytes, fresh_prefix, kafka_arguments, produce, records_of, transactions
from tests.support.messages import event, intervention
from tests.support.services import WEBHOOK_SECRET, Webhook, running
from tests.support.workers import wait_until, write_feature_bundle

pytestmark = [pytest.mark.kafka, pytest.mark.xdist_group("dispatcher")]


class Bench:
    def __init__(self, settings, webhook):
        self.settings, self.webhook = settings, webhook

    def dispatcher(self, *arguments, backoff="0.05", **options):
        return running(
            "dispatch", self.settings, "--url", self.webhook.url, "--backoff", backoff, *arguments, **options
        )

    def issue(self, *interventions, **options):
        produce(self.settings, "interventions", *interventions, **options)

    def receipts(self, *ids):
        """The (status, reason, attempts) of each, once they all have one."""

        def found():
            receipts = [json.loads(record.value) for record in records_of(self.settings, "deliveries")]
            by_id = {each["id"]: (each["status"], each["reason"], each["attempts"]) for each in receipts}
            assert len(by_id) == len(receipts)
            return by_id.keys() >= set(ids) and [by_id[name] for name in ids]

        return wait_until(found, f"receipts for {ids}")

    def hold(self, name, answer=200):
        """Keeps that intervention's next call open until the returned event is set."""
        release = threading.Event()
        self.webhook.script[name].append(lambda: release.wait(60) and answer)
        return release

    def wait_for_call(self, name):
        wait_until(lambda: self.webhook.calls[name], f"a call for {name}")

    def dead_letters(self):
        with Subscriber(DeadLetter, self.settings, follow=False) as letters:
            return {letter.original: letter for letter in letters}


@pytest.fixture(scope="module")
def bench(broker):
    with fresh_prefix(broker, partitions=2) as settings, Webhook() as webhook:
        bench = Bench(settings, webhook)
        with bench.dispatcher("--attempts", "3", "--timeout", "30") as bench.service:
            yield bench


@pytest.fixture
def idle_bench(kafka_settings):
    with Webhook() as webhook:
        yield Bench(kafka_settings, webhook)


def test_a_delivery_is_signed_and_keyed_by_its_id(bench):
    message = intervention("signed", reason="žádost")
    bench.issue(message, message)
    assert bench.receipts("signed") == [("delivered", None, 1)]

    [call] = bench.webhook.calls["signed"]
    assert Verifier(WEBHOOK_SECRET).verify(call.body, call.headers) == message
    assert call.headers["webhook-id"] == call.headers["idempotency-key"] == "signed"
    assert 'lendstream_deliveries_total{reason="",status="delivered"}' in httpx.get(f"{bench.service.url}/metrics").text


def test_history_and_what_was_not_to_be_sent_contact_nobody(bench):
    with transactions(bench.settings) as write:
        write("interventions", intervention("aborted"), end="abort")
    bench.issue(
        intervention("replayed", replayed=True),
        intervention("holdout", status="holdout"),
        intervention("suppressed", status="suppressed"),
        intervention("backlog", expires=format_time(now_ms() - SECOND_MS)),
        intervention("fresh"),
    )
    assert bench.receipts("backlog", "fresh") == [("skipped", "expired", 0), ("delivered", None, 1)]
    assert not any(bench.webhook.calls[name] for name in ("aborted", "replayed", "holdout", "suppressed", "backlog"))


def test_retries_honour_retry_after_and_failures_become_dead_letters(bench):
    bench.webhook.script |= {
        "flaky": [503, (429, {"Retry-After": "1"})],
        "down": [500] * 9,
        "refused": [400] * 9,
        "moved": [(307, {"Location": "/elsewhere"})] * 9,
        "later": [(503, {"Retry-After": "86400"})],
    }
    messages = {name: as_bytes(intervention(name)) for name in ("flaky", "down", "refused", "moved", "later", "a\nb")}
    bench.issue(b"not json", *messages.values())

    assert bench.receipts(*messages) == [
        ("delivered", None, 3),
        ("failed", "HTTP 500", 3),
        ("failed", "HTTP 400", 3),
        ("failed", "HTTP 307, and redirects are not followed", 3),
        ("failed", "HTTP 503, and it expires before the next attempt", 1),
        ("failed", "its id cannot go in an HTTP header", 0),
    ]
    assert bench.webhook.calls["flaky"][2].at - bench.webhook.calls["flaky"][1].at >= 1
    assert [call.path for call in bench.webhook.calls["moved"]] == ["/hook"] * 3
    letters = bench.dead_letters()
    assert letters.keys() == {b"not json", *messages.values()} - {messages["flaky"]}
    assert (letters[messages["down"]].topic, letters[messages["down"]].applicant_id) == ("interventions", "u1")


def test_a_slow_call_holds_up_no_other(bench):
    release = bench.hold("slow")
    bench.issue(intervention("slow"), *(intervention(f"quick{i}") for i in range(100)))
    assert set(bench.receipts(*(f"quick{i}" for i in range(100)))) == {("delivered", None, 1)}
    release.set()
    assert bench.receipts("slow") == [("delivered", None, 1)]


@pytest.mark.parametrize(
    ("topic", "fields", "reason"),
    [
        ("applicants", {"consent": {"sms": False}}, "opted out"),
        ("applicants", {"erase": True}, "erased"),
        ("applications", {"application_id": "a1"}, "submitted"),
    ],
)
def test_an_event_between_two_attempts_stops_the_second(bench, topic, fields, reason):
    name = reason.replace(" ", "-")
    release = bench.hold(name, answer=503)
    bench.issue(intervention(name, applicant_id=name))
    bench.wait_for_call(name)
    produce(bench.settings, topic, event(applicant_id=name, **fields), partition=1)
    release.set()
    assert bench.receipts(name) == [("skipped", reason, 1)]


def test_a_pause_stops_contacts_but_not_staff_alerts(bench):
    main(["pause", *kafka_arguments(bench.settings)])
    bench.issue(intervention("paused"), intervention("alert", trigger="review", arm=None))
    assert bench.receipts("paused", "alert") == [("skipped", "paused", 0), ("delivered", None, 1)]
    main(["resume", *kafka_arguments(bench.settings)])
    bench.issue(intervention("resumed"))
    assert bench.receipts("resumed") == [("delivered", None, 1)]


def test_a_refusal_behind_an_open_transaction_is_waited_for(bench):
    with transactions(bench.settings) as write:
        write("applicants", event(applicant_id="someone else"), end=None)
        produce(bench.settings, "applicants", event(applicant_id="hidden", consent={"sms": False}))
        bench.issue(intervention("hidden", applicant_id="hidden"))
        in_progress = "lendstream_deliveries_in_progress 1.0"
        wait_until(lambda: in_progress in httpx.get(f"{bench.service.url}/metrics").text, "the delivery to start")
        write.producer.abort_transaction()
    assert bench.receipts("hidden") == [("skipped", "opted out", 0)]


def test_a_refusal_that_is_hidden_during_a_long_wait_is_waited_for_too(bench):
    with transactions(bench.settings) as first, transactions(bench.settings) as second:
        first("outcomes", b"aborted", end=None)
        bench.issue(intervention("meanwhile", applicant_id="meanwhile"))
        in_progress = "lendstream_deliveries_in_progress 1.0"
        wait_until(lambda: in_progress in httpx.get(f"{bench.service.url}/metrics").text, "the delivery to start")
        time.sleep(0.6)
        second("applicants", b"aborted", end=None)
        produce(bench.settings, "applicants", event(applicant_id="meanwhile", consent={"sms": False}))
        first.producer.abort_transaction()
        time.sleep(0.6)
        second.producer.abort_transaction()
    assert bench.receipts("meanwhile") == [("skipped", "opted out", 0)]


def test_an_outage_is_outlasted_on_one_connection_with_both_secrets(idle_bench):
    bench, new_secret = idle_bench, "whsec_" + "bmV3IG9uZSEh" * 3
    bench.webhook.script |= {"outlasting": [404] * 12, "expiring": [404] * 999}
    bench.issue(intervention("outlasting"))
    with bench.dispatcher(
        backoff="0.0005", environment={"LENDSTREAM_WEBHOOK_SECRET": f"{WEBHOOK_SECRET} {new_secret}"}
    ):
        assert bench.receipts("outlasting") == [("delivered", None, 13)]
        bench.issue(intervention("expiring", expires=format_time(now_ms() + 2 * SECOND_MS)))
        [(status, reason, _)] = bench.receipts("expiring")
    assert status == "failed"
    assert "expire" in reason
    calls = bench.webhook.calls["outlasting"]
    assert len({call.client_port for call in calls}) == 1
    for secret in WEBHOOK_SECRET, new_secret:
        assert Verifier(secret).verify(calls[0].body, calls[0].headers)["id"] == "outlasting"


def test_gone_stops_the_calls_and_a_failed_delivery_can_be_sent_again(idle_bench):
    bench, calls = idle_bench, idle_bench.webhook.calls
    bench.webhook.script["nudge"] = [410, 404]
    bench.issue(intervention("nudge"))
    with bench.dispatcher() as stopped:
        wait_until(lambda: "410 Gone" in stopped.log, "the error")
        assert "lendstream_webhook_gone 1.0" in httpx.get(f"{stopped.url}/metrics").text
        stopped.process.terminate()
        assert stopped.process.wait(60) == 0
    assert len(calls["nudge"]) == 1

    def statuses():
        return [json.loads(record.value)["status"] for record in records_of(bench.settings, "deliveries")]

    with bench.dispatcher("--attempts", "1"):
        assert bench.receipts("nudge") == [("failed", "HTTP 404", 1)]
        assert len(resubmit(bench.settings, None).sent) == 1
        wait_until(lambda: statuses() == ["failed", "resubmitted", "delivered"], statuses)
        resubmit(bench.settings, None)
        bench.issue(intervention("next"))
        wait_until(lambda: calls["next"], "the next call")
    assert len(calls["nudge"]) == 3
    assert len(records_of(bench.settings, "interventions")) == 2


def test_a_kill_repeats_only_the_call_under_way_and_a_stop_repeats_none(idle_bench):
    bench, calls = idle_bench, idle_bench.webhook.calls
    cut_off, finishing = bench.hold("cut-off"), bench.hold("finishing")
    bench.issue(intervention("cut-off"), intervention("done"))
    with bench.dispatcher() as killed:
        bench.wait_for_call("cut-off")
        bench.receipts("done")
        killed.process.kill()
    cut_off.set()

    bench.issue(intervention("finishing"))
    with bench.dispatcher() as stopped:
        bench.wait_for_call("finishing")
        bench.receipts("cut-off")
        stopped.process.terminate()
        finishing.set()
        assert stopped.process.wait() == 0

    hanging = bench.hold("timed-out")
    bench.issue(intervention("timed-out"))
    with bench.dispatcher("--timeout", "0.5", "--attempts", "1"):
        assert bench.receipts("timed-out") == [("failed", "no answer in 0.5 s", 1)]
    hanging.set()
    assert {name: len(made) for name, made in calls.items()} == {
        "cut-off": 2,
        "done": 1,
        "finishing": 1,
        "timed-out": 1,
    }
    assert {call.headers["idempotency-key"] for call in calls["cut-off"]} == {"cut-off"}


def test_a_live_nudge_is_delivered_and_the_same_one_from_a_replay_is_not(idle_bench, start_worker, tmp_path):
    bench, settings = idle_bench, idle_bench.settings
    policy = 'holdout = 0\nquiet_hours = ["00:00", "00:00"]\nrules.stalled = { trigger = "stalled", silence = "1s" }'
    (tmp_path / "config.toml").write_text(f"[policy]\n{policy}")
    bundle = write_feature_bundle(tmp_path / "bundle", {"events": {"aggregate": "count", "window": "1d"}})
    start_worker(settings, bundle, "--config", tmp_path / "config.toml")

    def stalled_journey(name, time_ms):
        return {
            "applicants": event("consent", name, time=time_ms, consent={"email": True}),
            "activity": event("step", name, time=time_ms, action="start", application_id=name),
        }

    (history := tmp_path / "history").mkdir()
    for topic, message in stalled_journey("past", now_ms() - 60 * SECOND_MS).items():
        (history / f"{topic}.jsonl").write_bytes(as_bytes(message))
    (history / "history.toml").write_text(f"complete_until = {format_time(now_ms() - 30 * SECOND_MS)}")
    publish_history(History.open(history), settings)
    with open_publisher(settings) as publisher:
        for topic, message in stalled_journey("live", now_ms()).items():
            publisher.send(topic, [("live", as_bytes(message))])

    with bench.dispatcher() as dispatcher, Subscriber(Intervention, settings) as interventions:
        issued = {each.applicant_id: each for each in islice(interventions, 2)}
        assert [(issued[name].status, issued[name].replayed) for name in ("past", "live")] == [
            ("send", True),
            ("send", False),
        ]
        assert bench.receipts(issued["live"].id) == [("delivered", None, 1)]
        wait_until(lambda: "history never contacts anyone" in dispatcher.log, "the refusal")
    assert list(bench.webhook.calls) == [issued["live"].id]
