from pathlib import Path

from lendstream.cli.kafka_options import DEFAULT_KAFKA, KafkaOptions


def run(
    bundle: Path, /, *, accept_incomplete: bool = False, wait: float = 60, kafka: KafkaOptions = DEFAULT_KAFKA
) -> None:
    """Have the running workers score with another bundle. State, pause, caps and holdout stay as they are.

    Parameters
    ----------
    bundle
        The folder that `lendstream train` wrote.
    accept_incomplete
        Promote although the state lacks history that its features need. Scores name those features.
    wait
        Seconds to wait for the workers to confirm.
    """
    from lendstream._util.progress import notice
    from lendstream.events.control import Promote
    from lendstream.streams.bundles import publish_bundle
    from lendstream.streams.commanding import command_workers

    settings = kafka.settings()
    version = publish_bundle(settings, bundle).version
    command_workers(settings, Promote(version, accept_incomplete), wait)
    notice(f"Bundle {version} is serving. `lendstream rollback` goes back.")
