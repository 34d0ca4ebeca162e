"""The entity stage: keeps the tapes of devices, phones and the like, and answers queries on them."""

from itertools import islice

import msgspec

from lendstream.engine import keys
from lendstream.engine.agenda import MOST_PER_STEP, Agenda
from lendstream.engine.context import Context
from lendstream.engine.messages import Answer, EntityRow, Forget, Query
from lendstream.engine.plan import encode_features, tapes_for
from lendstream.engine.table import Table, encode
from lendstream.features.online.window_store import WindowState, WindowStore
from lendstream.times import NEVER

_decode_task = msgspec.msgpack.Decoder(Query | Forget).decode
_NO_FEATURES = encode_features({})


class Entity(msgspec.Struct, array_like=True, gc=False):
    tape: WindowState
    wake_ms: int = NEVER


class Entities:
    """Rows join a tape in any order. A query waits until every partition has sent what precedes it."""

    def __init__(self, context: Context) -> None:
        self._context = context
        self._entities = Table(context.store, Entity)
        self._tasks = Agenda(context.store, keys.ENTITY_TASKS)
        self._expiry = Agenda(context.store, keys.ENTITY_EXPIRY)
        self._swept_at_ms = 0

    def run(self, now_ms: int) -> None:
        context, mailbox = self._context, self._context.mailbox
        most = MOST_PER_STEP + len(mailbox.for_entities)
        if mailbox.for_entities:
            context.changed = True
            messages, mailbox.for_entities = mailbox.for_entities, []
            self._entities.prefetch({message.entity for message in messages})
            for message in messages:
                if isinstance(message, EntityRow):
                    self._append(message)
                else:
                    name = b"\0".join((message.event_id.encode(), keys.person(message.applicant_id), message.entity))
                    self._tasks.add(message.time_ms, name, encode(message))
        if self._tasks.next_due_ms == NEVER and not self._may_expire(now_ms):
            return
        frontier = mailbox.applied(now_ms)
        for _ in range(most):
            if (entry := self._tasks.first()) is None:
                break
            task = _decode_task(entry[2])
            if not frontier.has_passed(task.time_ms, task.mode, task.after_ms):
                break
            context.changed = True
            self._tasks.remove_first()
            self._answer(task) if isinstance(task, Query) else self._forget(task)
        else:
            context.outputs.result.unfinished = True
        self._swept_at_ms = now_ms
        for due_ms, key in islice(
            self._expiry.take_before(min(frontier.least_clock_ms(), self._tasks.next_due_ms)), most
        ):
            context.changed = True
            self._expire(key, due_ms)

    def save(self) -> None:
        for part in self._entities, self._tasks, self._expiry:
            part.save()

    def _may_expire(self, now_ms: int) -> bool:
        """Spares most steps a look at every partition's clock."""
        context = self._context
        is_due = context.changed and self._expiry.next_due_ms < context.progress.clock_ms
        return is_due or now_ms // 1000 != self._swept_at_ms // 1000

    def _keeper(self, key: bytes) -> tuple[WindowStore, int]:
        """The entity's kind of tape, and how long it remembers. The sender may know a kind that we do not yet."""
        by, recording = keys.split(key)[0], self._context.roster.recording
        window_ms = recording.windows_ms.get(by, recording.window_ms)
        return recording.others.get(by) or tapes_for(
            _NO_FEATURES, by
        ), window_ms + self._context.config.engine.max_lateness_ms

    def _append(self, message: EntityRow) -> None:
        key = message.entity
        tapes, memory_ms = self._keeper(key)
        if (entity := self._entities.get(key)) is None:
            self._entities.put(key, entity := Entity(WindowState()))
        if (due_ms := message.time_ms + memory_ms + 1) < entity.wake_ms:
            entity.wake_ms = self._expiry.move(key, entity.wake_ms, due_ms)
        tapes.append(entity.tape, key, self._context.store, message.event_id, message.entry)

    def _answer(self, query: Query) -> None:
        by, entity = keys.split(query.entity)[0], self._entities.get(query.entity)
        tapes = tapes_for(query.definitions, by)
        view = tapes.view(entity.tape if entity else WindowState(), query.entity, self._context.store, query.time_ms)
        answer = Answer(keys.parked(query.applicant_id, query.event_id), query.plan, by, tapes.read([view])[0])
        self._context.exchange.send(query.reply_to, answer)

    def _forget(self, task: Forget) -> None:
        if entity := self._entities.get(task.entity):
            tapes, _ = self._keeper(task.entity)
            tapes.erase(entity.tape, task.entity, self._context.store, task.applicant_id, task.time_ms)
            if entity.tape == WindowState():
                self._expiry.move(task.entity, entity.wake_ms, NEVER)
                self._entities.delete(task.entity)

    def _expire(self, key: bytes, due_ms: int) -> None:
        entity = self._entities.get(key)
        assert entity is not None, "an entity's timer is cancelled with it"
        tapes, memory_ms = self._keeper(key)
        next_ms = tapes.expire(entity.tape, key, self._context.store, due_ms - memory_ms)
        if next_ms is None:
            self._entities.delete(key)
        else:
            entity.wake_ms = self._expiry.move(key, NEVER, max(next_ms + memory_ms, due_ms) + 1)
