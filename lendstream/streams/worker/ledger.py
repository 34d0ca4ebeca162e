"""Work that is done but not yet committed."""

import asyncio
import time
from collections import defaultdict
from collections.abc import Mapping, Sequence
from itertools import islice

from lendstream.config.kafka import CHANGELOG
from lendstream.engine.ports import StepResult, Tally, TopicPartition
from lendstream.streams.store import Changes
from lendstream.streams.worker.batches import Pair
from lendstream.streams.worker.metrics import Metrics
from lendstream.streams.worker.table import Replica
from lendstream.streams.worker.transactions import Membership, Transactions
from lendstream.times import now_ms

# Group offsets serve only fencing and lag tools, and one lane's is enough to fence the whole transaction.
ALL_OFFSETS_EVERY_S = 1.0
# Bounds the next transaction's size, and keeps the one in flight far from its timeout.
MAX_DEFERRAL_S = 0.3


class Ledger:
    def __init__(
        self,
        transactions: Transactions,
        membership: Membership,
        replicas: Mapping[int, Replica],
        positions: Mapping[TopicPartition, int],
        metrics: Metrics,
    ) -> None:
        # The first offset of each lane that the engine has not processed.
        self.positions = dict(positions)
        self._transactions = transactions
        self._membership = membership
        self._replicas = replicas
        self._metrics = metrics
        self._records: defaultdict[TopicPartition, list[Pair]] = defaultdict(list)
        self._tallies: list[Tally] = []
        self._unreported = dict(positions)
        self._reported_at = 0.0
        self._flight: asyncio.Task[None] | None = None
        self._departed_at = 0.0
        self._has_committed = self._spoiled = False

    def record(self, result: StepResult) -> None:
        for lane, pairs in result.outputs.items():
            if pairs:
                self._records[lane] += pairs
        self.positions |= result.positions
        self._unreported |= result.positions
        self._tallies.append(result.tally)

    async def commit(self, *, overlap: bool) -> None:
        """Work with no outputs, which nobody waits for, may be left for a later call.

        With `overlap`, the next transaction fills while this one is in flight. That suits only a backlog, as each
        step then holds up the commit before it.
        """
        if self._flight and (self._flight.done() or not overlap):
            await self._land()
        if (self._flight or not self._records) and time.monotonic() - self._departed_at < MAX_DEFERRAL_S:
            return
        await self._land()
        self._depart()
        # The first commit runs alone, so that steps slow enough to time a transaction out still make progress.
        if not (overlap and self._has_committed):
            await self._land()

    async def close(self) -> None:
        """Commits all that is done, with every lane's offset."""
        if not self._spoiled:
            self._reported_at = 0.0
            await self._land()
            self._depart()
            await self._land()

    def spoil(self) -> None:
        """The stores hold half a step, which `close` must not commit."""
        self._spoiled = True

    def abandon(self) -> None:
        if self._flight and not self._flight.cancel() and not self._flight.cancelled():
            self._flight.exception()

    async def _land(self) -> None:
        if self._flight:
            # A rebalance cancels the caller, but should let the commit end. A failed one stays, and bars the next.
            await asyncio.shield(self._flight)
            self._flight = None

    def _depart(self) -> None:
        now = time.monotonic()
        changes = {p: taken for p, replica in self._replicas.items() if (taken := replica.store.take_changes())}
        records, self._records = self._records, defaultdict(list)
        tallies, self._tallies = self._tallies, []
        if self._unreported and now - self._reported_at >= ALL_OFFSETS_EVERY_S:
            offsets, self._unreported, self._reported_at = self._unreported, {}, now
        elif changes or records:
            offsets = dict(islice(self.positions.items(), 1))
        else:
            return
        self._departed_at = now
        self._flight = asyncio.create_task(self._fly(changes, records, offsets, tallies))

    async def _fly(
        self,
        changes: dict[int, Changes],
        outputs: dict[TopicPartition, list[Pair]],
        offsets: dict[TopicPartition, int],
        tallies: list[Tally],
    ) -> None:
        began_ms = now_ms()
        records: dict[TopicPartition, Sequence[Pair]] = {
            (CHANGELOG, p): list(taken.items()) for p, taken in changes.items()
        }
        records |= outputs
        ends = await self._transactions.commit(records, offsets, self._membership)
        self._has_committed = True
        for partition, taken in changes.items():
            replica = self._replicas[partition]
            replica.current_ms = began_ms
            replica.mark_committed(taken, ends[CHANGELOG, partition])
        self._metrics.count_commit(time.monotonic() - self._departed_at, outputs, tallies)
