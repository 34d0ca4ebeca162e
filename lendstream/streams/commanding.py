"""Sends a command to the workers, and learns whether they followed it."""

import time

import msgspec

from lendstream.config.kafka import KafkaSettings
from lendstream.errors import UserError
from lendstream.events import DeadLetter
from lendstream.events.control import Command
from lendstream.events.topics import CONTROL, DEAD_LETTERS
from lendstream.streams.connecting import open_admin
from lendstream.streams.lag import committed_offsets
from lendstream.streams.publishing import send_command
from lendstream.streams.reading import Reader


def command_workers(settings: KafkaSettings, command: Command, wait_s: float) -> None:
    """Returns once every partition has followed the command."""
    # Up to the logs' true ends, so that no refusal is missed for being in a transaction still open.
    with (
        Reader(settings, [CONTROL]) as control,
        Reader(settings, [DEAD_LETTERS], isolation_level="read_uncommitted") as letter_ends,
        Reader(settings, [DEAD_LETTERS]) as letters,
        open_admin(settings) as admin,
    ):
        before = letters.extents()
        send_command(settings, command)
        ends, deadline = control.extents(), time.monotonic() + wait_s
        while True:
            done = committed_offsets(admin, settings)
            if not (behind := [lane for lane in ends if done.get(lane, 0) < ends[lane].stop]):
                break
            if time.monotonic() > deadline:
                raise UserError(
                    f"after {wait_s:g} s, no worker has read the command on {len(behind)} of {len(ends)} partitions. "
                    "It stays queued and takes effect when they do; a refusal would then be a dead letter."
                )
            time.sleep(0.1)
        since = {lane: range(before[lane].stop, extent.stop) for lane, extent in letter_ends.extents().items()}
        written = (
            DeadLetter.model_validate_json(record.value or b"") for batch in letters.read(since) for record in batch
        )
        refusals = [each for each in written if each.topic == CONTROL and each.original == msgspec.json.encode(command)]
    if refusals:
        raise UserError(
            f"on {len(refusals)} of {len(ends)} partitions, the workers {refusals[0].error.replace(':', ' it:', 1)}"
        )
