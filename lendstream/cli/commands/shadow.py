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
    from lendstream.errors import UserError
    from lendstream.models.bundle import Bundle
    from lendstream.streams.deployments import change_deployment

    if (bundle is None) != stop:
        raise UserError("name the challenger's bundle, or pass --stop, but not both.")
    challenger = Bundle.load(bundle) if bundle else None
    change_deployment(kafka.settings(), lambda deployment: deployment.shadow(challenger), challenger, wait_s=wait)
    if challenger:
        notice(f"Bundle {challenger.version} is in shadow. Weigh it with `lendstream compare`.")
    else:
        notice("No challenger runs.")
