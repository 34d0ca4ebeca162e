from lendstream.cli.options import DEFAULT_KAFKA, KafkaOptions


def run(*, wait: float = 60, kafka: KafkaOptions = DEFAULT_KAFKA) -> None:
    """Undo the last promotion of a bundle, and of any config that was promoted with it.

    Parameters
    ----------
    wait
        Seconds to wait for the workers to confirm.
    """
    from lendstream._util.progress import notice
    from lendstream.engine.deployment import Deployment
    from lendstream.streams.deployments import change_deployment

    deployment = change_deployment(kafka.settings(), Deployment.roll_back, wait_s=wait)
    notice(f"Bundle {deployment.champion.version} is serving again, under policy {deployment.config.policy_version}.")
