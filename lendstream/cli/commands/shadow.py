from pathlib import Path

from lendstream.cli.kafka_options import DEFAULT_KAFKA, KafkaOptions


def run(
    bundle: Path | None = None, /, *, stop: bool = False, wait: float = 60, kafka: KafkaOptions = DEFAULT_KAFKA
) -> None:
    """Also score each application with a challenger, on the shadow-scores topic. It decides nothing.

    Parameters
    ----------
    bundle
        The challenger's folder.
    stop
        Stop the challenger that is running.
    wait
        Seconds to wait for the workers to confirm.
    """
    from lendstream._util.progress import notice
    from lendstream.errors import UserError
    from lendstream.events.control import Shadow
    from lendstream.streams.bundles import publish_bundle
    from lendstream.streams.commanding import command_workers

    if (bundle is None) != stop:
        raise UserError("name the challenger's bundle, or pass --stop, but not both.")
    settings = kafka.settings()
    version = publish_bundle(settings, bundle).version if bundle else None
    command_workers(settings, Shadow(version), wait)
    notice(f"Bundle {version} is in shadow. Weigh it with `lendstream compare`." if version else "No challenger runs.")
