"""Sends events on a fixed schedule, whether or not the engine keeps up.

It shares a core with the broker, so its requests are built beforehand, one for all partitions as Java's producer makes
them. librdkafka sends one for each, which fills that core at 24 partitions.
"""

import socket
import time
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor

import polars as pl
from aiokafka.protocol.produce import ProduceRequest_v7, ProduceResponse_v7
from aiokafka.record.default_records import DefaultRecordBatchBuilder

from lendstream.events.partitioning import partition_of
from lendstream.times import format_time, now_ms

TICK_MS = 5
# Leaves time to build the requests, which carry the times at which they are due.
LEAD_MS, LEAD_MS_PER_EVENT = 500, 0.025


def paced(events: pl.DataFrame, rate: int, after_s: int = 0) -> pl.DataFrame:
    return events.with_columns(after_ms=after_s * 1000 + pl.int_range(pl.len(), dtype=pl.Int64) * 1000 // rate)


def schedule(events: pl.DataFrame, partitions: int) -> dict[int, bytes]:
    """Each request, by the time at which it is due. `after_ms` is how long after the start an event is."""
    starts_ms = now_ms() + LEAD_MS + int(LEAD_MS_PER_EVENT * len(events))
    ticks = defaultdict(lambda: defaultdict(list))
    rows = events.sort("after_ms", maintain_order=True).select("topic", "applicant_id", "head", "tail", "after_ms")
    for topic, key, head, tail, after_ms in rows.iter_rows():
        due_ms = starts_ms + after_ms // TICK_MS * TICK_MS
        message = f'{head}"{format_time(due_ms)}"{tail}'
        ticks[due_ms][topic, partition_of(key.encode(), partitions)].append((key.encode(), message.encode()))
    requests = {due_ms: _request(partitions, due_ms) for due_ms, partitions in ticks.items()}
    assert now_ms() < starts_ms, "the load was not built in time"
    return requests


def _request(partitions: dict[tuple[str, int], list[tuple[bytes, bytes]]], due_ms: int) -> bytes:
    topics = defaultdict(list)
    for (topic, partition), pairs in partitions.items():
        batch = DefaultRecordBatchBuilder(2, 0, 0, -1, -1, -1, 2**20)
        for offset, (key, message) in enumerate(pairs):
            batch.append(offset, due_ms, key, message, [])
        topics[topic].append((partition, bytes(batch.build())))
    request = ProduceRequest_v7(None, 1, 30_000, list(topics.items()))
    body = request.build_request_header(0, "load").encode() + request.encode()
    return len(body).to_bytes(4) + body


def send_load(broker: str, requests: dict[int, bytes]) -> list[bytes]:
    """Returns the broker's answers, undecoded."""
    host, port = broker.split(":")
    with socket.create_connection((host, int(port)), timeout=60) as connection, ThreadPoolExecutor(1) as listener:
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        read = connection.makefile("rb").read
        answers = listener.submit(lambda: [read(int.from_bytes(read(4))) for _ in requests])
        for due_ms, request in requests.items():
            time.sleep(max(due_ms / 1000 - time.time(), 0))
            connection.sendall(request)
        return answers.result()


def check_answers(answers: list[bytes]) -> None:
    for answer in answers:
        response = ProduceResponse_v7.decode(answer[4:])
        assert not any(row[1] for _, rows in response.topics for row in rows), response
