import sys
from typing import Annotated

from cyclopts import Parameter

from lendstream.cli.options import DEFAULT_KAFKA, KafkaOptions


def run(
    topic: str,
    /,
    *,
    follow: Annotated[bool, Parameter(negative="--no-follow")] = True,
    from_end: bool = False,
    group: str | None = None,
    kafka: KafkaOptions = DEFAULT_KAFKA,
) -> None:
    """Print a topic's committed messages as JSON Lines, from its beginning.

    Parameters
    ----------
    topic
        Such as credit-scores, dropoff-scores, interventions, dead-letters or deliveries.
    follow
        Wait for new messages until Ctrl-C, or stop at the topic's present end.
    from_end
        Print only messages that arrive from now on.
    group
        Go on where this consumer group left off. After a kill, the last lines may be printed again.
    """
    from lendstream.streams.subscriber import json_lines

    for chunk in json_lines(kafka.settings(), topic, from_start=not from_end, follow=follow, group=group):
        sys.stdout.buffer.write(chunk)
        sys.stdout.buffer.flush()
