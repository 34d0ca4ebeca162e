from pathlib import Path
from typing import Annotated

from cyclopts import Parameter

from lendstream.cli.options import DEFAULT_KAFKA, KafkaOptions


def run(
    *ids: str,
    everything: Annotated[bool, Parameter(name="--all")] = False,
    corrected: Path | None = None,
    kafka: KafkaOptions = DEFAULT_KAFKA,
) -> None:
    """Send dead letters' messages back to their input topics, and print the ids of those sent. Safe to repeat.

    An intervention that could not be delivered goes back to the dispatchers, unless it has expired.

    Parameters
    ----------
    ids
        The `id` of each dead letter, as `lendstream tail dead-letters` shows it.
    everything
        Every dead letter whose message is a valid event, or an intervention that has not expired.
    corrected
        A file with the JSON event to send in place of one dead letter's message.
    """
    from lendstream._util.progress import notice
    from lendstream.errors import UserError
    from lendstream.streams.dead_letters import resubmit

    if everything == bool(ids):
        raise UserError("name the dead letters' ids, or pass --all, but not both.")
    message = corrected.read_bytes().strip() if corrected else None
    outcome = resubmit(kafka.settings(), None if everything else set(ids), message)
    for letter_id in outcome.sent:
        print(letter_id)
    for letter_id, reason in outcome.refused.items():
        notice(f"Not sent: {letter_id}: {reason}")
    summary = f"{len(outcome.sent):,} resubmitted, {len(outcome.refused):,} not sent."
    if outcome.refused and not everything:
        raise UserError(summary)
    notice(summary)
