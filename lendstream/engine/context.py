"""What the stages of one partition share."""

from dataclasses import dataclass

from lendstream.config import Config
from lendstream.engine.exchange import Exchange, Mailbox
from lendstream.engine.outputs import Outputs
from lendstream.engine.policy.triggers import Triggers
from lendstream.engine.progress import Progress
from lendstream.engine.roster import Roster
from lendstream.store import Store


@dataclass(slots=True)
class Context:
    partition: int
    store: Store
    config: Config
    triggers: Triggers
    progress: Progress
    roster: Roster
    outputs: Outputs
    exchange: Exchange
    mailbox: Mailbox
    # Whether this step did anything that has to be saved.
    changed: bool = False
