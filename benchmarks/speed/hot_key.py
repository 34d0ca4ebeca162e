"""What an event and an application cost in a window store, for ordinary applicants and for a key with a million events.

An update is the state's whole work for one event, on RocksDB: get and decode the head, append, encode and put it.
Changes are committed every 500 events.
"""

import itertools
import statistics
import tempfile
import time
from contextlib import closing
from pathlib import Path

import cyclopts
import msgspec

from benchmarks.speed.features import simulated_history
from lendstream.config.features import Velocity, velocities
from lendstream.events.decoding import event_decoder
from lendstream.features.defaults import default_features
from lendstream.features.online.window_store import Appended, WindowState, WindowStore
from lendstream.history.reader import History
from lendstream.history.slices import slices
from lendstream.store import MemoryStore
from lendstream.streams.store import RocksStore, open_database

BATCH = 500
decode_state, encode = msgspec.msgpack.Decoder(WindowState).decode, msgspec.msgpack.Encoder().encode


def update_all(windows, store, updates):
    """Microseconds, changelog bytes and changelog records for each event, and the largest value written."""
    started, written, records, largest = time.perf_counter(), 0, 0, 0
    for at in range(0, len(updates), BATCH):
        for key, event in updates[at : at + BATCH]:
            stored = store.get(key)
            state = decode_state(stored) if stored else WindowState()
            windows.append(state, key, store, event.event_id, windows.writers["activity"](event))
            store.put(key, encode(state))
        changes = store.take_changes()
        store.mark_committed(changes)
        sizes = list(map(len, filter(None, changes.values())))
        written += sum(sizes) + sum(map(len, changes))
        records, largest = records + len(changes), max(largest, *sizes)
    return (time.perf_counter() - started) * 1e6 / len(updates), written / len(updates), records / len(updates), largest


def append_us(windows, updates):
    """Making the entry and appending it, with nothing else."""
    store, heads = MemoryStore(), {key: WindowState() for key, _ in updates}
    started = time.perf_counter()
    for key, event in updates:
        windows.append(heads[key], key, store, event.event_id, windows.writers["activity"](event))
    return (time.perf_counter() - started) * 1e6 / len(updates)


def read_us(windows, store, reads):
    """The median time of a lone read, and the last one's values."""
    seconds = []
    for key, time_ms in reads:
        state = decode_state(store.get(key))
        started = time.perf_counter()
        [values] = windows.read([windows.view(state, key, store, time_ms)])
        seconds.append(time.perf_counter() - started)
    return statistics.median(seconds) * 1e6, values


def widened(features, count):
    """The same features over more windows."""
    own = [feature for feature in velocities(features).values() if feature.by == "applicant_id"]
    variants = (feature.model_dump() | {"window": f"{days}d"} for days in itertools.count(7, 23) for feature in own)
    return {f"f{at}": Velocity.model_validate(each) for at, each in enumerate(itertools.islice(variants, count))}


def measure(history, store, hot_events):
    features, decode = default_features(history), event_decoder("activity")
    features["everything"] = Velocity.model_validate({"aggregate": "count", "window": "180d"})
    windows = WindowStore(features, "applicant_id")
    events = [decode(message) for part in slices(history) for message in part.messages["activity"]["message"]]
    cold = [(event.applicant_id.encode(), event) for event in events]
    # A lender's events for one person arrive far apart, so no batch gets two of them.
    turns = {}
    cold.sort(key=lambda update: next(turns.setdefault(update[0], itertools.count())))
    cold = cold[: len(cold) * 9 // 10]
    # One person's device, doing what everybody does, for 30 days.
    bot = [
        msgspec.structs.replace(event, attributes=(event.attributes or {}) | {"device_id": "d1"})
        for event in events[:50_000]
    ]
    step_ms = 30 * 86_400_000 // hot_events
    hot = [
        (b"bot", msgspec.structs.replace(bot[at % len(bot)], time=at * step_ms, event_id=f"bot-{at}"))
        for at in range(hot_events)
    ]

    print(f"{'update':<34}{'us':>8}{'bytes':>8}{'records':>9}{'largest':>9}")
    print(f"{'entry and append alone':<34}{append_us(windows, cold):8.2f}")
    tenth = hot_events // 10
    rows = {"ordinary applicants": cold, "hot key, first 90%": hot[:-tenth], "hot key, last 10%": hot[-tenth:]}
    for name, updates in rows.items():
        print("{:<34}{:8.2f}{:8.0f}{:9.2f}{:9,}".format(name, *update_all(windows, store, updates)), flush=True)
    state = decode_state(store.get(b"bot"))
    for _, event in hot[::997]:
        assert (
            windows.append(state, b"bot", store, event.event_id, windows.writers["activity"](event)) is Appended.REPEAT
        )

    store.flush()
    latest = {key: event.time + 1 for key, event in cold}
    usual = [(key, time_ms) for key, time_ms in latest.items() if 80 <= decode_state(store.get(key)).entries <= 140]
    print(f"{'read, from RocksDB':<34}{'us':>8}")
    print(f"{'100 events, default features':<34}{read_us(windows, store, usual)[0]:8.0f}")
    wide = WindowStore(widened(features, 200), "applicant_id")
    print(f"{'100 events, 200 features':<34}{read_us(wide, store, usual)[0]:8.0f}")
    microseconds, values = read_us(windows, store, [(b"bot", hot_events * step_ms)] * 9)
    assert values["everything"] == hot_events
    print(f"{f'{hot_events:,} events, default features':<34}{microseconds:8.0f}")


def main(*, hot_events: int = 1_000_000, work: Path | None = None) -> None:
    """`work` keeps the generated history between runs."""
    with tempfile.TemporaryDirectory() as scratch, closing(open_database(Path(scratch, "state"))) as database:
        measure(History.open(simulated_history(work or Path(scratch), 3000)), RocksStore(database), hot_events)


if __name__ == "__main__":
    cyclopts.run(main)
