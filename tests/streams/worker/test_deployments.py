"""What serves, through commands, restarts and takeovers."""

import asyncio
import os
import shutil
from concurrent.futures import ThreadPoolExecutor

import confluent_kafka
import pytest
from kafka import TopicPartition

from lendstream.config import ServingConfig, load_config
from lendstream.engine.deployment import Deployment, read_deployment
from lendstream.engine.engine import Engine
from lendstream.errors import UserError
from lendstream.events.partitioning import partition_of
from lendstream.models.bundle import Bundle
from lendstream.models.manifest import seal, verify
from lendstream.models.registry import BundleRegistry, pack_bundle, unpack_bundle
from lendstream.store import MemoryStore
from lendstream.streams.bundles import KafkaBundleRegistry
from lendstream.streams.connecting import open_admin
from lendstream.streams.deployments import latest_deployment, set_paused, write_deployment
from lendstream.streams.wire import fetch
from lendstream.streams.wire.errors import Interrupted
from lendstream.streams.wire.transactions import Transactions
from lendstream.streams.worker.scoring import ScoringProcessor
from tests.support.kafka import kafka_arguments
from tests.support.workers import committed, deploy, wait_until, write_feature_bundle

pytestmark = pytest.mark.kafka


@pytest.fixture
def run(lendstream, kafka_settings):
    return lambda *arguments: lendstream(*arguments, *kafka_arguments(kafka_settings))


@pytest.fixture
def bundle_of(tmp_path):
    """Bundles with other versions, whose features the state can serve."""
    return lambda name: write_feature_bundle(tmp_path / name, {name: {"aggregate": "count", "window": "7d"}})


@pytest.fixture
def config_of(tmp_path):
    def write(holdout):
        (path := tmp_path / f"{holdout}.toml").write_text(f"[policy]\nholdout = {holdout}\n")
        return path

    return write


def next_scores(lender, field, *workers):
    """The values of one field in the scores of a new application on every partition."""
    before = {score["id"] for score in lender.committed("credit-scores")}
    for partition, person in enumerate(people_by_partition()):
        lender.send_raw("applications", partition, lender.event(person, application_id=os.urandom(4).hex()))
    scores = [score for score in lender.outputs("credit-scores", *workers) if score["id"] not in before]
    assert len(scores) == 2
    return {score[field] for score in scores}


def test_a_worker_keeps_in_memory_only_the_bundles_that_the_deployment_names(bundle_of):
    first, second, third = bundles = [Bundle.load(bundle_of(name)) for name in "abc"]
    registry = BundleRegistry(bundles)
    engine = Engine({0: MemoryStore()}, 1, registry.loaded)
    engine.deployment = Deployment.first(first, ServingConfig()).promote(second, None).promote(third, None)
    asyncio.run(ScoringProcessor(engine, registry, None).prepare([]))
    assert registry.loaded.keys() == {second.version, third.version}


def people_by_partition():
    return [next(name for name in "abcdefgh" if partition_of(name.encode(), 2) == number) for number in range(2)]


def share(*workers):
    for worker in workers:
        worker.wait_for(lambda w=worker: w.metric("lendstream_partitions", role="active") == 1, "one partition")


def test_no_takeover_or_old_option_brings_a_retired_bundle_back(lender, start, run, counting_bundle, bundle_of):
    old, new, quick = counting_bundle, bundle_of("new"), ("--session-timeout", 2)
    first, second = start(*quick), start(*quick, name="b")
    share(first, second)
    run("promote", new)
    assert first.stop() == 0
    first = start(*quick, bundle=new)
    share(first, second)
    first.kill()
    assert next_scores(lender, "bundle", second) == {verify(new)}

    assert second.stop() == 0
    workers = start(name="b"), start(name="empty-disk")
    assert next_scores(lender, "bundle", *workers) == {verify(new)}
    for worker in workers:
        worker.wait_for_log("is not the one that serves")

    run("rollback")
    restarted = start(bundle=new).wait_until_ready()
    assert next_scores(lender, "bundle", restarted, *workers) == {verify(old)}


def test_all_partitions_decide_by_one_policy(lender, start, run, config_of, tmp_path):
    configs = config_of(0.2), config_of(0.3), config_of(0.4)
    started, promoted, rolled_out = (load_config(path).policy_version for path in configs)
    first, second = start("--config", configs[0]), start(name="b")
    share(first, second)
    assert next_scores(lender, "policy", first, second) == {started}

    (tmp_path / "no-policy.toml").write_text('[engine]\nmax_lateness = "1d"\n')
    with pytest.raises(SystemExit, match="would drop the cut-offs"):
        run("promote", "--config", tmp_path / "no-policy.toml")
    run("promote", "--config", configs[1])
    assert first.stop() == 0
    first = start("--config", configs[0])
    first.wait_for_log("--config is not the one in force")
    assert next_scores(lender, "policy", first, second) == {promoted}

    assert first.stop() == 0
    first = start("--config", configs[2]).wait_until_ready()
    assert next_scores(lender, "policy", first, second) == {rolled_out}


def test_a_change_that_cannot_work_is_refused_before_it_is_written(lender, start, run, counting_bundle, tmp_path):
    spend = write_feature_bundle(tmp_path / "spend", {"spend": {"aggregate": "sum", "field": "amount", "window": "1h"}})
    (shutil.copytree(spend, tmp_path / "damaged") / "contents.json").write_text("{}")
    (tmp_path / "typo.toml").write_text("[fields.incme]\nrequired = true\n")
    with pytest.raises(SystemExit, match="nothing is deployed"):
        run("promote", spend)
    before = deploy(lender.settings, counting_bundle)
    for arguments, cause in [
        (["promote"], "name a bundle, or pass --config"),
        (["promote", spend], "does not hold, for: spend"),
        (["promote", tmp_path / "damaged"], "is damaged"),
        (["promote", "--config", tmp_path / "typo.toml"], "incme"),
        (["shadow", counting_bundle], "already serving"),
        (["rollback"], "no promotion is left"),
    ]:
        with pytest.raises(SystemExit, match=cause):
            run(*arguments)
    assert latest_deployment(lender.settings) == before

    with pytest.raises(SystemExit, match="stays queued"):
        run("promote", spend, "--accept-incomplete", "--wait", 0)
    assert next_scores(lender, "bundle", start()) == {verify(spend)}


def test_a_pause_from_before_the_first_worker_holds(kafka_settings, start, run, tmp_path):
    run("pause")
    first = start().wait_until_ready()
    assert latest_deployment(kafka_settings).paused
    assert first.stop() == 0

    # While the topics are empty, there is no history for a bundle to lack.
    spend = write_feature_bundle(tmp_path / "spend", {"spend": {"aggregate": "sum", "field": "amount", "window": "1h"}})
    start(bundle=spend).wait_until_ready()
    assert latest_deployment(kafka_settings).champion.version == verify(spend)
    assert latest_deployment(kafka_settings).paused
    run("resume")
    assert not latest_deployment(kafka_settings).paused


def test_a_deployment_that_was_deleted_is_taken_from_the_state(lender, start, run, bundle_of):
    worker, new = start().wait_until_ready(), bundle_of("new")
    run("promote", new)
    assert worker.stop() == 0
    with open_admin(lender.settings) as admin:
        admin.delete_records({TopicPartition(lender.settings.topic("control"), number): -1 for number in range(2)})
    assert next_scores(lender, "bundle", start()) == {verify(new)}


def test_a_writer_that_is_overtaken_makes_its_change_again(kafka_settings, counting_bundle, bundle_of):
    deploy(kafka_settings, counting_bundle)
    challenger, seen_paused = Bundle.load(bundle_of("challenger")), []

    def shadow_while_another_pauses(log):
        seen_paused.append(log.latest.paused)
        with ThreadPoolExecutor(1) as pool:
            if len(seen_paused) == 1:
                pool.submit(set_paused, kafka_settings, True).result()
        return log.latest.shadow(challenger)

    final = write_deployment(kafka_settings, shadow_while_another_pauses, challenger)
    assert seen_paused == [False, True]
    assert final.paused
    assert final.challenger.version == challenger.version
    on_partition = [[], []]
    for record in committed(kafka_settings, "control"):
        on_partition[record.partition].append(read_deployment(record.value))
    assert on_partition[0] == on_partition[1]
    assert on_partition[0][2:] == [final]


def test_a_change_whose_answer_is_lost_is_made_once(kafka_settings, counting_bundle, bundle_of, monkeypatch):
    deploy(kafka_settings, counting_bundle)
    deploy(kafka_settings, bundle_of("new"))
    end = Transactions._end

    async def lose_answer(self):
        await end(self)
        raise Interrupted("the answer was lost")

    monkeypatch.setattr(Transactions, "_end", lose_answer)
    assert write_deployment(kafka_settings, lambda log: log.latest.roll_back()) == latest_deployment(kafka_settings)
    assert latest_deployment(kafka_settings).champion.version == verify(counting_bundle)


def test_a_bundle_of_any_size_is_fetched_without_reading_the_others(kafka_settings, bundle_of, tmp_path, monkeypatch):
    bundles = [bundle_of(name) for name in ("before", "wanted", "after")]
    for path in bundles:
        (path / "weights").write_bytes(os.urandom(9 << 20))
        seal(path)
        deploy(kafka_settings, path)
    sizes, read = [], fetch.read_committed
    monkeypatch.setattr(fetch, "read_committed", lambda data, *rest: sizes.append(len(data)) or read(data, *rest))
    version = verify(bundles[1])
    assert KafkaBundleRegistry(kafka_settings, tmp_path / "fetched").get(version).features.keys() == {"wanted"}
    assert 9 << 20 < sum(sizes) < 12 << 20

    (tmp_path / "fetched" / version / "weights").write_text("damaged")
    registry = KafkaBundleRegistry(kafka_settings, tmp_path / "fetched")
    assert verify(registry.get(version).path) == version
    for unknown, cause in [("1" * 16, "never published"), ("../wanted", "not a bundle's version")]:
        with pytest.raises(UserError, match=cause):
            registry.get(unknown)
        assert registry.find(unknown) is None


@pytest.mark.parametrize(("packed", "cause"), [(b"not a zip", "damaged on Kafka"), (None, "is bundle")])
def test_what_is_not_the_bundle_is_not_kept(counting_bundle, tmp_path, packed, cause):
    with pytest.raises(UserError, match=cause):
        unpack_bundle("0" * 16, packed or pack_bundle(Bundle.load(counting_bundle)), tmp_path / "archive")
    assert not list((tmp_path / "archive").iterdir())


def test_the_first_deployment_waits_until_earlier_workers_are_stopped(kafka_settings, start):
    earlier = confluent_kafka.Consumer({"bootstrap.servers": kafka_settings.broker, "group.id": kafka_settings.group})
    try:
        earlier.subscribe([kafka_settings.topic("control")])
        wait_until(lambda: earlier.poll(0.1) or earlier.assignment(), "its assignment")
        worker = start()
        assert worker.wait() == 1
    finally:
        earlier.close()
    assert "Stop every worker, then upgrade" in worker.log
    assert committed(kafka_settings, "control") == []
