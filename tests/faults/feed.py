"""The product's own replay, let through in portions, with bad messages mixed in."""

import json
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from unittest import mock

from lendstream.history.slices import count_rows, slices
from lendstream.simulator import kafka_replay
from lendstream.streams.publishing import open_publisher
from lendstream.times import DAY_MS, now_ms

SLICE_PAUSE_S = 0.1
SLICES_PER_PORTION = 12


class Feed:
    def __init__(self, history, settings, portions, random):
        self.sent = Counter()
        # (topic, message) of each one that must become a dead letter.
        self.spoiled = Counter()
        self._history, self._settings, self._random = history, settings, random
        self._slice_rows = max(1, count_rows(history) // (portions * SLICES_PER_PORTION))
        self._allowed = threading.Semaphore(0)
        self._lent = 0
        self._waiting = self._unlimited = False
        self._stop = threading.Event()
        self._late_topic = None
        self._delayed = []

    def __enter__(self):
        with ExitStack() as stack:
            stack.enter_context(mock.patch.object(kafka_replay, "slices", self._slices))
            stack.enter_context(mock.patch.object(kafka_replay, "open_publisher", self._open_publisher))
            pool = stack.enter_context(ThreadPoolExecutor(1))
            self._replay = pool.submit(kafka_replay.publish_history, self._history, self._settings, stop=self._stop)
            self._stack = stack.pop_all()
        return self

    def __exit__(self, *_):
        self._stop.set()
        self._allowed.release()
        self._stack.close()

    @property
    def is_waiting(self):
        assert not self._replay.done() or not self._replay.result(), "the history ran out before the faults did"
        return self._waiting

    def allow(self):
        """The next portion, less what was lent before it."""
        repaid = min(self._lent, SLICES_PER_PORTION - 2)
        self._lent -= repaid
        self._release(SLICES_PER_PORTION - repaid)

    def lend_slice(self):
        self._lent += 1
        self._release(1)

    def _release(self, slice_count):
        self._waiting = False
        self._allowed.release(slice_count)

    def finish(self):
        self._unlimited = True
        self._allowed.release()
        self._replay.result()

    @contextmanager
    def delaying(self, topic):
        """Keeps one topic's messages and marks back, so that the others run ahead."""
        self._late_topic = topic
        yield
        self._late_topic = None

    def _slices(self, history):
        for piece in slices(history, self._slice_rows):
            if not self._unlimited:
                if not self._allowed.acquire(blocking=False):
                    self._waiting = True
                    self._allowed.acquire()
                time.sleep(SLICE_PAUSE_S)
            yield piece

    @contextmanager
    def _open_publisher(self, settings):
        with open_publisher(settings) as publisher:
            send, broadcast = self._delayable(publisher.send), self._delayable(publisher.broadcast)
            publisher.send = lambda topic, events, headers: send(topic, self._with_extras(topic, list(events)), headers)
            publisher.broadcast = broadcast
            yield publisher

    def _delayable(self, publish):
        def maybe_later(topic, *arguments):
            if topic == self._late_topic:
                self._delayed.append((publish, topic, arguments))
                return
            while self._late_topic is None and self._delayed:
                delayed, late_topic, late_arguments = self._delayed.pop(0)
                delayed(late_topic, *late_arguments)
            publish(topic, *arguments)

        return maybe_later

    def _with_extras(self, topic, events):
        if not events:
            return events
        applicant_id, message = self._random.choice(events)
        event, serial = json.loads(message), self.sent["events"]
        # A refusal of consent takes effect whatever its time, so only a consent can be too far ahead.
        consent = {"consent": dict.fromkeys(event["consent"], True)} if event.get("consent") else {}
        bad = [
            message[: self._random.randrange(1, len(message))],
            json.dumps(event | consent | {"event_id": f"future-{serial}", "time": now_ms() + DAY_MS}).encode(),
        ]
        self.spoiled.update((topic, value) for value in bad)
        repeats = self._random.sample(events, 1 + len(events) // 100)
        extras = [*repeats, *((applicant_id, value) for value in bad)]
        if topic == "activity":
            # Each one's key is written once. A busy key is written again, which would hide a faulty restore.
            for visitor in (f"visitor-{serial}-{number}" for number in range(3)):
                visit = {"event_id": visitor, "applicant_id": visitor, "time": event["time"], "action": "login"}
                extras.append((visitor, json.dumps(visit).encode()))
        self.sent.update(events=len(events), repeated=len(repeats), malformed=1, future_dated=1)
        return events + extras
