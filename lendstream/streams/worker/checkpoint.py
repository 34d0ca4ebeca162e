"""Commits the work of one or more steps: outputs, changes to the state and offsets, in one transaction."""

import asyncio
import time
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence, Set
from itertools import islice

from lendstream.engine.ports import StepResult, Tally, TopicPartition
from lendstream.streams.store import Changes
from lendstream.streams.wire.batches import KeyValue
from lendstream.streams.wire.transactions import GroupOffsets, Membership, Records, Transactions
from lendstream.streams.worker.replicas import Replica
from lendstream.times import now_ms

# Outputs are committed at once, with the partitions that they rely on. Work that nobody waits for, and a backlog, are
# committed this often, which bounds a transaction's size and keeps it far from its timeout.
COMMIT_INTERVAL_S = 0.3
# Group offsets serve only fencing and lag tools, and one partition's is enough to fence the whole transaction.
ALL_OFFSETS_EVERY_S = 1.0

# Takes a commit's duration in seconds, its outputs and its steps' tallies.
OnCommit = Callable[[float, Records, Sequence[Tally]], None]


class Checkpoint:
    """Holds what the steps have done since the last commit. `replicas` are by their partition of the changelog."""

    def __init__(
        self,
        transactions: Transactions,
        membership: Membership,
        replicas: Mapping[TopicPartition, Replica],
        positions: Mapping[TopicPartition, int],
        on_commit: OnCommit,
    ) -> None:
        # The first offset of each source partition that no step has processed.
        self.positions = dict(positions)
        self._transactions = transactions
        self._membership = membership
        self._replicas = replicas
        self._on_commit = on_commit
        self._outputs: defaultdict[TopicPartition, list[KeyValue]] = defaultdict(list)
        self._tallies: list[Tally] = []
        # The partitions that the next commit must hold. None stands for all.
        self._relied_on: set[int] | None = None
        self._unsent_offsets = dict(positions)
        # One offset fences each transaction, and carries its note. The positions that count are in the changelog.
        self._fence = dict(islice(positions.items(), 1))
        self._all_offsets_sent_at = 0.0
        self._commit: asyncio.Task[None] | None = None
        self._commit_began_at = self._all_committed_at = 0.0
        self._has_committed = self._has_failed = False

    def add(self, result: StepResult) -> None:
        for partition, records in result.outputs.items():
            if records:
                self._outputs[partition] += records
        self.positions |= result.positions
        self._unsent_offsets |= result.positions
        self._tallies.append(result.tally)
        if result.relies_on is None or self._relied_on is None:
            self._relied_on = None
        else:
            self._relied_on |= result.relies_on

    def mark_failed(self) -> None:
        """The stores hold half a step, which `close` must not commit."""
        self._has_failed = True

    async def commit_if_due(self, *, backlog: bool) -> None:
        """Commits now if there are outputs, and otherwise once the commit interval has passed.

        In a `backlog`, the next steps run while a commit is in flight. Live, each would hold that commit up.
        """
        # Steps slow enough to time a transaction out must still make progress, so the first commit runs alone.
        # Under a quota, more steps would only make the next transaction, and the wait after it, longer.
        overlap = backlog and self._has_committed and not self._transactions.is_throttled
        if self._commit and (self._commit.done() or not overlap):
            await self._await_commit()
        is_due = time.monotonic() - self._all_committed_at >= COMMIT_INTERVAL_S
        if (self._commit or not self._outputs) and not is_due:
            return
        await self._await_commit()
        self._begin_commit(None if is_due or overlap else self._relied_on)
        if not overlap:
            await self._await_commit()

    async def close(self) -> None:
        """Commits all that is done, with every partition's offset."""
        if not self._has_failed:
            self._all_offsets_sent_at = 0.0
            await self._await_commit()
            self._begin_commit(None)
            await self._await_commit()

    def abandon(self) -> None:
        """Stops any commit in flight. Its outcome is learnt from the changelog."""
        if self._commit and not self._commit.cancel() and not self._commit.cancelled():
            self._commit.exception()

    async def _await_commit(self) -> None:
        if self._commit:
            # A rebalance cancels the caller, but should let the commit end. A failed one stays, and bars the next.
            await asyncio.shield(self._commit)
            self._commit = None

    def _begin_commit(self, only: Set[int] | None) -> None:
        """With `only`, the other partitions' changes wait. Each partition in a transaction makes the broker slower."""
        now, self._relied_on = time.monotonic(), set()
        changes = {
            log: taken
            for log, replica in self._replicas.items()
            if (only is None or log.partition in only) and (taken := replica.store.take_changes())
        }
        offsets: dict[TopicPartition, int] = {}
        if only is None:
            self._fence = dict(islice(self.positions.items(), 1))
            if self._unsent_offsets and now - self._all_offsets_sent_at >= ALL_OFFSETS_EVERY_S:
                offsets, self._unsent_offsets, self._all_offsets_sent_at = self._unsent_offsets, {}, now
        if not (changes or offsets or self._outputs):
            self._tallies = []
            return
        if only is None:
            self._all_committed_at = now
        outputs, self._outputs = self._outputs, defaultdict(list)
        tallies, self._tallies = self._tallies, []
        self._commit_began_at = now
        self._commit = asyncio.create_task(self._run_commit(changes, outputs, self._fence | offsets, tallies))

    async def _run_commit(
        self,
        changes: Mapping[TopicPartition, Changes],
        outputs: Records,
        offsets: Mapping[TopicPartition, int],
        tallies: Sequence[Tally],
    ) -> None:
        began_ms = now_ms()
        records = {**{log: list(taken.items()) for log, taken in changes.items()}, **outputs}
        written = await self._transactions.commit(records, GroupOffsets(offsets, self._membership))
        self._has_committed = True
        for log, taken in changes.items():
            replica = self._replicas[log]
            replica.current_ms = began_ms
            replica.mark_committed(taken, written[log].stop)
        self._on_commit(time.monotonic() - self._commit_began_at, outputs, tallies)
