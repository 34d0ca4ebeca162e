"""Single faults for `Forked(prepare=...)`: each function runs in the worker, or returns one that does."""

import asyncio
import resource
from functools import partial


def fail_on_action(action):
    """A bug in the engine that one message sets off."""
    return partial(_fail_on_action, action)


def damage_batches_holding(text):
    """Bytes that rot between the broker's disk and the worker."""
    return partial(_damage_batches_holding, text)


def lose_commit_answer(committed):
    """The first commit with scores fails, either before or after Kafka has carried it out."""
    return partial(_lose_commit_answer, committed)


def limit_file_size(size):
    """Writes past this size fail in this process alone, as they would on a full disk."""
    return partial(resource.setrlimit, resource.RLIMIT_FSIZE, (size, size))


def refresh_metadata_often():
    from lendstream.streams.worker import faust_app

    faust_app.METADATA_AGE_MS = 200


def hang_when_leaving(abort_fails):
    """At a stop, Kafka refuses the last abort, or does not answer the request to leave the group."""
    return partial(_hang_when_leaving, abort_fails)


def overlook_hidden_events_and_refusals():
    """A log seems to end where an open transaction begins, and a person's first answer on consent stands for ever."""
    from lendstream.engine.policy import contact
    from lendstream.services.dispatcher import suppression
    from lendstream.streams.wire import fetch

    result, updated = fetch.FetchResult, contact.updated
    fetch.FetchResult = lambda *fields: (batch := result(*fields))._replace(end_offset=batch.stable_offset)
    contact.updated = suppression.updated = lambda known, *answer, live: known or updated(known, *answer, live=live)


def _hang_when_leaving(abort_fails):
    from aiokafka.consumer.group_coordinator import GroupCoordinator

    from lendstream.streams.wire.errors import Interrupted
    from lendstream.streams.worker.host import Worker

    leave = Worker._leave

    async def refuse():
        raise Interrupted("a partition has no leader")

    async def troubled_leave(self):
        if abort_fails:
            self._context.transactions.is_open, self._context.transactions.reset = True, refuse
        else:
            GroupCoordinator._maybe_leave_group = lambda _: asyncio.sleep(3600)
        await leave(self)

    Worker._leave = troubled_leave


def _lose_commit_answer(committed):
    from lendstream.streams.wire.errors import Interrupted
    from lendstream.streams.wire.transactions import Transactions

    commit, end = Transactions.commit, Transactions._end

    async def failing_end(self):
        Transactions.commit, Transactions._end = commit, end
        if committed:
            await end(self)
        raise Interrupted("the answer was lost")

    async def watching_commit(self, records, *rest):
        if any(topic == "credit-scores" for topic, _ in records):
            Transactions._end = failing_end
        return await commit(self, records, *rest)

    Transactions.commit = watching_commit


def _fail_on_action(action):
    from lendstream.engine.stages.applicants import ApplicantStage

    apply = ApplicantStage.apply

    def buggy_apply(self, arrivals, *rest):
        if any(arrival.event.action == action for arrival in arrivals):
            raise ZeroDivisionError
        return apply(self, arrivals, *rest)

    ApplicantStage.apply = buggy_apply


def _damage_batches_holding(text):
    from lendstream.streams.wire import fetch

    read = fetch.read_committed
    fetch.read_committed = lambda data, *rest: read(data.replace(text, text.upper()), *rest)
