"""Quotas, refusals and lost markers, on a real broker."""

import asyncio
import uuid
from contextlib import contextmanager

import pytest
from aiokafka.protocol.api import RequestStruct, Response
from aiokafka.protocol.types import Array, Boolean, Float64, Int32, Schema, String

from lendstream.engine.ports import TopicPartition
from lendstream.errors import UserError
from lendstream.streams.connecting import MAX_RECORD_BYTES
from lendstream.streams.wire import cluster as cluster_module
from lendstream.streams.wire.batches import as_dead_letter
from lendstream.streams.wire.cluster import LOG_END, Cluster, run_on_cluster
from lendstream.streams.wire.errors import Fenced, Interrupted, check
from lendstream.streams.wire.fetch import Fetcher
from lendstream.streams.wire.requests import FencedOffsetCommit, Versioned
from lendstream.streams.wire.transactions import Transactions
from tests.support.kafka import fresh_prefix, produce, records_of
from tests.support.workers import wait_until

pytestmark = [pytest.mark.kafka, pytest.mark.xdist_group("eager broker")]

ACTIVITY, SCORES, CHANGELOG = (TopicPartition(name, 0) for name in ("activity", "credit-scores", "changelog"))
TOPICS = ACTIVITY.topic, SCORES.topic, CHANGELOG.topic
TEXT = String("utf-8")


class QuotasAltered(Response):
    API_KEY, API_VERSION = 49, 0
    SCHEMA = Schema(("throttle_time_ms", Int32))


class AlterClientQuotas(RequestStruct):
    API_KEY, API_VERSION, RESPONSE_TYPE = 49, 0, QuotasAltered
    ENTITY, CHANGES = Array(("type", TEXT), ("name", TEXT)), Array(("key", TEXT), ("to", Float64), ("remove", Boolean))
    SCHEMA = Schema(("entries", Array(("entity", ENTITY), ("changes", CHANGES))), ("validate_only", Boolean))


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

    def alter(remove):
        request = AlterClientQuotas([([("client-id", client_id)], [(key, bytes_per_second, remove)])], False)
        run_on_cluster(settings, TOPICS, lambda cluster: cluster.send(*cluster.by_leader([SCORES]), Versioned(request)))

    alter(remove=False)
    try:
        yield
    finally:
        alter(remove=True)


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

    with pytest.raises(UserError, match=f"discarded offsets 0 to {commits - 1} of .*{partition.topic} partition 0"):
        run_on_cluster(kafka_settings, TOPICS, scenario)
