"""Quotas, refusals and lost markers, on a real broker."""

import asyncio
import json
import uuid
from contextlib import contextmanager

import pytest

from lendstream.engine.ports import TopicPartition
from lendstream.errors import UserError
from lendstream.streams.connecting import MAX_RECORD_BYTES
from lendstream.streams.wire import cluster as cluster_module
from lendstream.streams.wire.batches import as_dead_letter
from lendstream.streams.wire.cluster import LOG_END, Cluster, run_on_cluster
from lendstream.streams.wire.commit_audit import CommittedWrite, confirm_writes, encode_writes, noted_writes
from lendstream.streams.wire.errors import Fenced, Interrupted, check
from lendstream.streams.wire.fetch import Fetcher
from lendstream.streams.wire.requests import FencedOffsetCommit, Versioned
from lendstream.streams.wire.transactions import GroupOffsets, Membership, Transactions
from tests.faults.launcher import Forked
from tests.support.kafka import fresh_prefix, produce, records_of
from tests.support.quotas import set_quota
from tests.support.workers import wait_until, write_feature_bundle

pytestmark = [pytest.mark.kafka, pytest.mark.xdist_group("eager broker")]

ACTIVITY, SCORES, CHANGELOG = (TopicPartition(name, 0) for name in ("activity", "credit-scores", "changelog"))
TOPICS = ACTIVITY.topic, SCORES.topic, CHANGELOG.topic


@pytest.fixture
def kafka_settings(eager_broker):
    with fresh_prefix(eager_broker, partitions=1) as settings:
        # A new topic's leader takes a moment to know of its role.
        run_on_cluster(settings, TOPICS, lambda cluster: cluster.log_offsets([ACTIVITY, SCORES, CHANGELOG], LOG_END))
        yield settings


@contextmanager
def quota(settings, monkeypatch, key, bytes_per_second):
    """Only for a client id of this test's own."""
    monkeypatch.setattr(cluster_module, "CLIENT_ID", client_id := uuid.uuid4().hex)
    set_quota(settings, client_id, key, bytes_per_second)
    try:
        yield
    finally:
        set_quota(settings, client_id, key, None)


async def new_transactions(cluster, timeout_ms=60_000):
    transactions = Transactions(cluster, cluster.settings.prefix, timeout_ms, outputs=[SCORES.topic])
    await transactions.reset()
    return transactions


def values(settings, partition):
    return [record.value for record in records_of(settings, partition.topic)]


def test_a_throttled_fetch_is_not_taken_for_an_empty_one(kafka_settings, monkeypatch, caplog):
    produce(kafka_settings, "activity", bytes(300_000))

    async def read_again_and_again(cluster):
        while "quota" not in caplog.text:
            fetcher = Fetcher(cluster, "test", {ACTIVITY: 0}, 1 << 20, as_dead_letter)
            batches = await fetcher.fetch(wait=False)
            assert [len(batch.records) for batch in batches.values()] == [1]

    with quota(kafka_settings, monkeypatch, "consumer_byte_rate", 500_000):
        run_on_cluster(kafka_settings, TOPICS, read_again_and_again)


def test_a_transaction_far_over_the_produce_quota_commits_and_the_next_one_waits(kafka_settings, monkeypatch):
    backlog = [(None, bytes(900_000))] * 8

    async def commit_backlog(cluster):
        transactions = await new_transactions(cluster, timeout_ms=10_000)
        # A broker applies a quota a moment after it has accepted it.
        while not transactions.is_throttled:
            await transactions.commit({ACTIVITY: [(None, bytes(100_000))]})
        await transactions.commit({SCORES: backlog})
        assert transactions.is_throttled
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(transactions.commit({SCORES: backlog}), 0.2)
        assert not transactions.is_open

    with quota(kafka_settings, monkeypatch, "producer_byte_rate", 200_000):
        run_on_cluster(kafka_settings, TOPICS, commit_backlog)
    wait_until(lambda: len(values(kafka_settings, SCORES)) == len(backlog), "the backlog")


def test_no_request_is_larger_than_managed_services_allow(kafka_settings, monkeypatch):
    sizes, send = [], Cluster.send

    async def measured(self, broker, request, channel="requests"):
        if channel.startswith("records"):
            sizes.append(len(request.prepare({0: (7, 7)}).encode()))
        return await send(self, broker, request, channel)

    async def commit(cluster):
        records = {partition: [(b"key", bytes(3 << 20))] for partition in (ACTIVITY, SCORES, CHANGELOG)}
        return await (await new_transactions(cluster)).commit(records)

    monkeypatch.setattr(Cluster, "send", measured)
    assert list(run_on_cluster(kafka_settings, TOPICS, commit).values()) == [range(1)] * 3
    assert len(sizes) == 2
    assert max(sizes) <= MAX_RECORD_BYTES


def test_a_record_that_kafka_will_never_take_is_not_retried(kafka_settings):
    async def write_without_a_key(cluster):
        await (await new_transactions(cluster)).commit({CHANGELOG: [(None, b"")]})

    with pytest.raises(UserError, match=r"refused to write to .*changelog partition 0: INVALID_RECORD"):
        run_on_cluster(kafka_settings, TOPICS, write_without_a_key)


@pytest.mark.parametrize(
    ("code", "kind"),
    [*((code, Interrupted) for code in (-1, 6, 90, 120)), (22, Fenced), *((code, UserError) for code in (29, 76, 999))],
)
def test_only_errors_that_are_known_to_pass_are_retried(code, kind):
    with pytest.raises(kind, match=f"code {code}"):
        check("act", [0, code])


@pytest.mark.parametrize("versions", [{}, {28: (0, 2)}])
def test_an_old_broker_is_named_as_such(versions):
    with pytest.raises(UserError, match=r"needs Kafka 2\.8"):
        Versioned(FencedOffsetCommit()).prepare(versions)


async def commit_with_no_marker(transactions, records):
    """The log as KAFKA-20734 leaves it: the commit was acknowledged, but the transaction is still open there."""
    end, transactions._end = transactions._end, lambda: asyncio.sleep(0)
    await transactions.commit(records)
    transactions._end = end


async def abort_one(transactions):
    await transactions._write({SCORES: [(None, b"aborted")]}, with_offsets=False)
    await transactions.reset()


def test_an_output_that_an_abort_took_with_it_is_published_again_once(kafka_settings):
    async def scenario(cluster):
        transactions = await new_transactions(cluster)
        await transactions.commit({SCORES: [(None, b"first")], CHANGELOG: [(b"key", b"state")]})
        await abort_one(transactions)
        await commit_with_no_marker(transactions, {SCORES: [(None, b"second"), (None, b"third")]})
        await abort_one(transactions)
        await abort_one(transactions)

    run_on_cluster(kafka_settings, TOPICS, scenario)
    assert values(kafka_settings, SCORES) == [b"first", b"second", b"third"]


@pytest.mark.parametrize(("partition", "commits"), [(CHANGELOG, 1), (SCORES, 2)])
def test_a_loss_that_cannot_be_made_good_stops_the_writer(kafka_settings, partition, commits):
    async def scenario(cluster):
        transactions = await new_transactions(cluster)
        for _ in range(commits):
            await commit_with_no_marker(transactions, {partition: [(b"key", b"value")]})
        await abort_one(transactions)

    with pytest.raises(UserError, match=f"discarded its records from offset 0 of .*{partition.topic} partition 0"):
        run_on_cluster(kafka_settings, TOPICS, scenario)


@pytest.fixture
def ready_coordinators(kafka_settings):
    """A new broker's coordinators interrupt the first commit, and a scenario that starts over writes twice."""

    async def commit_offsets(cluster):
        transactions = Transactions(cluster, "first-" + kafka_settings.prefix, 60_000, kafka_settings.group)
        await transactions.reset()
        await transactions.commit({}, GroupOffsets({ACTIVITY: 0}, Membership(-1, "")))
        await noted_writes(cluster, kafka_settings.group, [ACTIVITY])

    run_on_cluster(kafka_settings, TOPICS, commit_offsets)


@pytest.mark.usefixtures("ready_coordinators")
def test_a_loss_after_the_writer_was_killed_stops_the_next_worker_until_it_is_told_to_go_on(
    kafka_settings, start_worker, tmp_path
):
    async def lose_a_score(cluster):
        dead = Transactions(cluster, "dead-" + kafka_settings.prefix, 60_000, kafka_settings.group)
        await dead.reset()
        # The same producer's next marker is an abort, as if this partition had missed the commit's.
        written = await dead._write({SCORES: [(None, b"lost")]}, with_offsets=False)
        writes = dead._writes_to_note(written)
        await dead.reset()
        await dead._write({}, with_offsets=True)
        await dead._send_offsets(GroupOffsets({ACTIVITY: 0}, Membership(-1, "")), writes)
        await dead._end()
        return written[SCORES].start

    lost = run_on_cluster(kafka_settings, TOPICS, lose_a_score)
    bundle = write_feature_bundle(tmp_path / "bundle", {})
    for _ in range(2):
        worker = start_worker(kafka_settings, bundle, launch=Forked)
        assert worker.wait() == 1
        assert f"discarded its records from offset {lost} of {kafka_settings.topic('credit-scores')}" in worker.log
    start_worker(kafka_settings, bundle, "--skip-lost-input", launch=Forked).wait_for_log("Going on without them")


@pytest.mark.usefixtures("ready_coordinators")
def test_a_commit_notes_the_latest_write_on_each_partition_and_those_still_in_doubt(kafka_settings):
    async def scenario(cluster):
        first, second = (
            Transactions(cluster, f"{kafka_settings.prefix}-{n}", 60_000, kafka_settings.group) for n in "ab"
        )
        read = GroupOffsets({ACTIVITY: 0}, Membership(-1, ""))

        async def noted_after(transactions, records):
            await transactions.commit(records, read)
            # The next transaction begins only once this one's markers are written.
            await transactions.commit({ACTIVITY: [(None, b"")]})
            return {(each.topic, each.offset) for each in await noted_writes(cluster, kafka_settings.group, [ACTIVITY])}

        await first.reset()
        await second.reset()
        await first.commit({SCORES: [(None, b"a")], CHANGELOG: [(b"key", b"")]}, read)
        assert await noted_after(first, {SCORES: [(None, b"b")]}) == {("credit-scores", 2), ("changelog", 0)}
        await second.inherit([ACTIVITY])
        assert await noted_after(second, {}) == {("credit-scores", 2), ("changelog", 0)}
        await confirm_writes(cluster, second.inherited, skip_lost=False)
        assert {topic for topic, _ in await noted_after(second, {})} == {"activity"}

    run_on_cluster(kafka_settings, TOPICS, scenario)


def test_the_note_fits_a_brokers_default_limit_however_many_partitions_there_are():
    writes = [CommittedWrite("credit-scores", number, 2**40, 2**40) for number in range(5000)]
    text = encode_writes(writes)
    assert 3000 < len(text) <= 4096
    assert json.loads(text)[0] == list(writes[0])
