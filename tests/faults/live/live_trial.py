"""One run of the live suite: start everything, cause the faults round by round, let it settle, and judge."""

import asyncio
import json
import os
import time
import uuid
from collections import defaultdict
from random import Random
from unittest import mock

from lendstream.config.kafka import KafkaSettings
from lendstream.events.control import MARK_HEADER, Mark, Span
from lendstream.events.topics import APPLICATIONS, CREDIT_SCORES, DEAD_LETTERS, INPUT_TOPICS, INTERVENTIONS
from lendstream.history.reader import History
from lendstream.services.dispatcher.webhook import SECRET_VARIABLE
from lendstream.services.recorder.recorder import Recorder
from lendstream.streams.publishing import open_publisher
from lendstream.streams.topics import DELIVERIES, ensure_topics
from lendstream.times import NEVER, now_ms
from tests.faults.live.expectations import FEATURES, Findings, check_contacts, check_same, check_scores
from tests.faults.live.injector import DURATIONS_S, Injector
from tests.faults.live.supervisor import Supervisor
from tests.faults.live.visitors import SILENCE_S, Visitors
from tests.support.services import WEBHOOK_SECRET, Webhook
from tests.support.workers import committed, write_feature_bundle

SETTLE_WITHIN_S = 90
# A score names only the incomplete features that something reads, so each has a knock-out that never applies.
POLICY = f"""
[policy]
quiet_hours = ["00:00", "00:00"]
holdout = 0
rules.stalled = {{ trigger = "stalled", silence = "{SILENCE_S}s" }}
""" + "".join(f'knockouts.{name} = {{ feature = "{name}", below = -1 }}\n' for name in FEATURES)


def run_live_trial(brokers, folder, rounds, *, seed, durations_s=DURATIONS_S, prepare=None, tell=lambda _: None):
    """Each of `rounds` names the faults that overlap. `prepare` runs in every worker and service before it starts."""
    settings = KafkaSettings(broker=brokers.address, prefix=f"live-{uuid.uuid4().hex[:8]}")
    ensure_topics(settings)
    _declare_no_past(settings)
    bundle, config = write_feature_bundle(folder / "bundle", FEATURES), folder / "policy.toml"
    config.write_text(POLICY)
    findings = Findings()

    async def run():
        closing = asyncio.Event()
        injector = Injector(brokers, settings, supervisor, visitors, Random(seed), durations_s)
        async with supervisor.running():
            async with asyncio.TaskGroup() as tasks:
                tasks.create_task(visitors.visit(closing))
                for faults in rounds:
                    tell(faults)
                    outcomes = await asyncio.gather(*map(injector.cause, faults), return_exceptions=True)
                    findings.counts["faults"] += len(faults)
                    # The oracle still judges what has happened so far.
                    if failures := [repr(outcome) for outcome in outcomes if outcome]:
                        findings.wrong["faults that did not pass"] += failures
                        break
                    await injector.wait_for_the_gateway()
                closing.set()
            await asyncio.to_thread(_settle, settings, visitors)

    with Webhook() as webhook, mock.patch.dict(os.environ, {SECRET_VARIABLE: WEBHOOK_SECRET}):
        supervisor = Supervisor(settings, folder, bundle, config, webhook.url, prepare)
        visitors = Visitors(supervisor.gateway_url, Random(seed))
        asyncio.run(run())
    (folder / "sent.jsonl").write_text("".join(f"{json.dumps(vars(each))}\n" for each in visitors.sent))
    _judge(settings, supervisor, visitors, webhook, findings)
    return findings


def _declare_no_past(settings):
    """As warming up from an empty history that is whole from its start, so that no window begins incomplete."""
    with open_publisher(settings) as publisher:
        for topic in INPUT_TOPICS:
            publisher.broadcast(topic, Mark("done", now_ms(), now_ms(), (Span(-NEVER, NEVER),)), [MARK_HEADER])


def _messages(settings, topic):
    return [json.loads(record.value) for record in committed(settings, topic)]


def _settle(settings, visitors):
    """Waits for every score, nudge and receipt that is due. What is still missing then is the oracle's to report."""
    applications = {each.body["application_id"] for each in visitors.sent if each.topic == APPLICATIONS}
    deadline = time.monotonic() + SETTLE_WITHIN_S
    while time.monotonic() < deadline:
        nudges = _messages(settings, INTERVENTIONS)
        to_send = {each["id"] for each in nudges if each["status"] == "send"}
        if (
            visitors.silent <= {each["applicant_id"] for each in nudges}
            and to_send <= {each["id"] for each in _messages(settings, DELIVERIES)}
            and applications <= {each["application_id"] for each in _messages(settings, CREDIT_SCORES)}
        ):
            return
        time.sleep(1)


def _judge(settings, supervisor, visitors, webhook, findings):
    findings.counts.update(visitors.counts)
    scores, nudges = _messages(settings, CREDIT_SCORES), _messages(settings, INTERVENTIONS)
    check_scores(visitors.sent, scores, findings)

    calls, wall_offset_s = defaultdict(dict), time.time() - time.monotonic()
    for name, made in webhook.calls.items():
        calls[json.loads(made[0].body)["applicant_id"]][name] = [call.at + wall_offset_s for call in made]
    check_contacts(calls, visitors.opt_outs, supervisor.services["dispatch"].freezes, findings)
    owed = [each for each in nudges if each["applicant_id"] in visitors.silent]
    check_same("silences with no nudge, or two", visitors.silent, (each["applicant_id"] for each in owed), findings)
    for nudge in owed:
        # Behind an open transaction that outlasts its patience, a worker cannot rule out a refusal.
        is_in_order = nudge["id"] in webhook.calls or nudge["reason"] == "consent unknown"
        findings.expect(is_in_order, "nudges not delivered", (nudge["applicant_id"], nudge["reason"]))
    check_same("dead letters", [], (each["error"] for each in _messages(settings, DEAD_LETTERS)), findings)
    check_same("crashes", [], (crash for each in supervisor.everyone for crash in each.crashes), findings)

    with Recorder(settings, supervisor.history) as recorder:
        recorder.record_round()
    history = History.open(supervisor.history, tell=lambda _: None)
    recorded = history.outputs(CREDIT_SCORES).collect()["id"]
    check_same("scores not recorded once", (score["id"] for score in scores), recorded, findings)
    applied = (each.body["event_id"] for each in visitors.sent if each.topic == APPLICATIONS)
    check_same("applications not recorded once", applied, history.scan(APPLICATIONS).collect()["event_id"], findings)
