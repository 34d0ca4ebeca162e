from pathlib import Path

from lendstream.cli.options import DEFAULT_KAFKA, KafkaOptions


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
    from lendstream.api.deploying import shadow
    from lendstream.errors import UserError

    if (bundle is None) != stop:
        raise UserError("name the challenger's bundle, or pass --stop, but not both.")
    if challenger := shadow(bundle, broker=kafka.broker, prefix=kafka.prefix, wait=wait).challenger:
        notice(f"Bundle {challenger.version} is in shadow. Weigh it with `lendstream compare`.")
    else:
        notice("No challenger runs.")
