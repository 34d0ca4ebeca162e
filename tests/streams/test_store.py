import random
from collections import deque
from contextlib import closing

import pytest

from lendstream.store import MemoryStore
from lendstream.streams.store import RocksStore, open_database


@pytest.mark.parametrize("seed", range(4))
def test_reads_see_every_write_and_rocksdb_only_committed_ones(seed, tmp_path):
    dice, keys = random.Random(seed), [bytes([index]) for index in range(12)]
    model, committed, in_flight = MemoryStore(), {}, deque()
    with closing(open_database(tmp_path)) as database:
        store = RocksStore(database)
        for _ in range(1500):
            key, move = dice.choice(keys), dice.randrange(10)
            if move < 4:
                value = dice.choice([b"-", b"x"])
                store.put(key, value), model.put(key, value)
            elif move < 6:
                store.delete(key), model.delete(key)
            elif move == 6:
                in_flight.append((store.take_changes(), dict(model)))
            elif move < 9 and in_flight:
                changes, committed = in_flight.popleft()
                store.mark_committed(changes)
            else:
                store.flush()
                assert dict(database.items()) == committed
            assert store.get_many(keys) == [store.get(key) for key in keys] == model.get_many(keys)
            assert store.scan(key, b"\x0a", 3) == model.scan(key, b"\x0a", 3)
