"""What a warm replay takes from a recorded history besides its events: the pause, and the contacts for the caps."""

import msgspec
import polars as pl

from lendstream._util.progress import notice
from lendstream.config.kafka import KafkaSettings
from lendstream.engine.policy.contact import WEEK_MS
from lendstream.events.control import CONTACTED_BY
from lendstream.events.decoding import Event
from lendstream.events.topics import INTERVENTIONS
from lendstream.history.reader import History
from lendstream.services.recorder.archive import archived_deployments
from lendstream.streams.deployments import set_paused
from lendstream.times import now_ms


def keep_pause(history: History, settings: KafkaSettings) -> None:
    """Pauses contacts if the recorded prefix was left paused, unless this one has been resumed since that began."""
    folders = sorted(history.paths, key=lambda folder: history.audit.spans.get(folder, (0, 0)))
    deployments = [deployment for folder in folders for deployment in archived_deployments(folder)]
    if not (deployments and deployments[-1].paused):
        return
    if set_paused(settings, True, unless_resumed_after_ms=deployments[-1].pauses[-1].from_ms):
        notice("Contacts were paused when the history ends, so they are paused here. `lendstream resume` lifts that.")


def recent_contacts(history: History) -> list[tuple[str, bytes]]:
    """The applicant and a message for `applicants`, for each contact that still counts towards a cap."""
    time = pl.col("time")
    contacts = (
        history.outputs(INTERVENTIONS)
        .filter(pl.col("status") != "suppressed", pl.col("trigger") != "review", ~pl.col("replayed"))
        .filter(time > now_ms() - WEEK_MS)
        .unique("id")
        .sort("id")
        # Workers tell a person's contacts apart by their times.
        .select("id", "applicant_id", "channel", time + pl.int_range(pl.len()).over("applicant_id", "time"))
        .collect()
    )
    events = (
        Event(row["time"], f"contact-{row['id']}", row["applicant_id"], {CONTACTED_BY: row["channel"]})
        for row in contacts.iter_rows(named=True)
    )
    return [(event.applicant_id, msgspec.json.encode(event)) for event in events]
