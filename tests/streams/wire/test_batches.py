import struct

from aiokafka.record.default_records import DefaultRecordBatchBuilder
from aiokafka.record.util import calc_crc32c
from hypothesis import given
from hypothesis import strategies as st

from lendstream.streams.wire.batches import MAX_BATCH_BYTES, as_dead_letter, build_batch, read_committed
from lendstream.streams.wire.requests import AbortedTransaction
from lendstream.times import now_ms

ABORT, COMMIT = b"\0\0\0\0", b"\0\0\0\1"
_CONTROL_FLAG, _CRC_AT, _ATTRIBUTES_AT, _COUNT_AT, _HEADER_BYTES = 0x20, 17, 21, 57, 61


def sealed(batch, offset):
    struct.pack_into(">qi", batch, 0, offset, len(batch) - 12)
    struct.pack_into(">I", batch, _CRC_AT, calc_crc32c(bytes(batch[_ATTRIBUTES_AT:])))
    return bytes(batch)


def data_batch(offset, values, producer=-1, codec=0, headers=()):
    builder = DefaultRecordBatchBuilder(2, codec, producer >= 0, producer, 0, 0, 1 << 20)
    for number, value in enumerate(values):
        builder.append(number, 0, None, value, list(headers))
    return sealed(builder.build(), offset)


def marker(offset, producer, kind, compacted=False):
    batch = bytearray(build_batch([(kind, b"")], (producer, 0), -1, 0).data)
    batch[_ATTRIBUTES_AT + 1] |= _CONTROL_FLAG
    if compacted:
        batch[_COUNT_AT:] = bytes(_HEADER_BYTES - _COUNT_AT)
    return sealed(batch, offset)


@st.composite
def logs(draw):
    """Interleaved transactions, as (batches with their next offset, committed offsets, aborted transactions)."""
    batches, kept, aborted, open_offsets, end = [], [], [], {}, 0

    def add(batch, size):
        nonlocal end
        end += size
        batches.append((batch, end))

    def close(producer, commits):
        offsets = open_offsets.pop(producer)
        kept.extend(offsets) if commits else aborted.append((producer, offsets[0], end))
        add(marker(end, producer, COMMIT if commits else ABORT, compacted=commits and draw(st.booleans())), 1)

    for producer, size in draw(st.lists(st.tuples(st.integers(-1, 2), st.integers(0, 3)), min_size=1, max_size=25)):
        if size:
            offsets = range(end, end + size)
            (kept if producer < 0 else open_offsets.setdefault(producer, [])).extend(offsets)
            add(data_batch(end, [b"%d" % offset for offset in offsets], producer, draw(st.integers(0, 4))), size)
        elif producer in open_offsets:
            close(producer, draw(st.booleans()))
    for producer in list(open_offsets):
        close(producer, draw(st.booleans()))
    return batches, sorted(kept), aborted


@given(logs(), st.integers(0, 10), st.integers(0, 300))
def test_exactly_the_committed_records_are_read_however_fetches_are_cut(log, start, spare_bytes):
    batches, kept, aborted = log
    offset, found = start, []
    while unread := [batch for batch, end in batches if end > offset]:
        data = b"".join(unread)[: len(unread[0]) + spare_bytes]
        overlapping = [AbortedTransaction(producer, first) for producer, first, last in aborted if last >= offset]
        records, offset = read_committed(data, offset, overlapping, as_dead_letter)
        found += [(record.offset, record.value) for record in records]
    assert found == [(offset, b"%d" % offset) for offset in kept if offset >= start]


@given(st.data())
def test_damage_anywhere_under_the_checksum_gives_up_only_one_offset(data):
    damaged = bytearray(data_batch(1, [b"b", b"c"], codec=data.draw(st.integers(0, 4))))
    damaged[data.draw(st.integers(_CRC_AT, len(damaged) - 1))] ^= data.draw(st.integers(1, 255))
    records, next_offset = read_committed(
        data_batch(0, [b"a"]) + damaged + data_batch(3, [b"d"]), 0, (), as_dead_letter
    )
    assert ([record.offset for record in records], next_offset) == ([0, 1], 2)
    assert records[1].value.endswith(damaged)


def test_a_header_that_is_not_utf8_spoils_nothing():
    batch = data_batch(0, [b"a", b"b"], headers=[("??", b"1"), ("fine", b"2")]).replace(b"??", b"\xff\xfe")
    records, _ = read_committed(sealed(bytearray(batch), 7), 8, (), as_dead_letter)
    assert [(r.offset, r.value, r.headers[1]) for r in records] == [(8, b"b", ("fine", b"2"))]
    assert type(records[0].value) is bytes


def test_a_record_with_no_timestamp_counts_as_arriving_when_it_is_read():
    builder = DefaultRecordBatchBuilder(2, 0, 0, -1, 0, 0, 1 << 20)
    builder.append(0, 1234, b"key", b"dated", [])
    builder.append(1, -1, b"key", b"undated", [("name", b"value")])
    before_ms = now_ms()
    (dated, undated), _ = read_committed(sealed(builder.build(), 0), 0, (), as_dead_letter)
    assert dated.timestamp == 1234
    assert before_ms <= undated.timestamp <= now_ms()
    assert (undated.offset, undated.key, undated.value) == (1, b"key", b"undated")
    assert undated.headers == [("name", b"value")]


def test_batches_are_bounded_but_never_empty():
    third = bytes(MAX_BATCH_BYTES // 3)
    assert build_batch([(None, third * 9), (None, b"")], (1, 0), 0, 0).record_count == 1
    batch, count = build_batch([(b"gone", None), *[(b"key", third)] * 4], (1, 0), 0, 0)
    records, _ = read_committed(batch, 0, (), as_dead_letter)
    assert count == 3
    assert [(record.key, record.value) for record in records] == [(b"gone", None), (b"key", third), (b"key", third)]
