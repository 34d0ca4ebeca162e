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
    from lendstream.streams.deployments import change_deployment, latest_deployment

    settings = kafka.settings()
    wanted = latest_deployment(settings).roll_back()
    # Only expressions need the bundle itself, and with it the models' libraries.
    if any(wanted.config.policy.decision_expressions()) or any(wanted.config.policy.rule_expressions()):
        from lendstream.engine.policy.checks import check_config
        from lendstream.streams.bundles import fetch_bundle

        check_config(fetch_bundle(settings, wanted.champion.version), wanted.config)
    deployment = change_deployment(settings, Deployment.roll_back, wait_s=wait)
    notice(f"Bundle {deployment.champion.version} is serving again, under policy {deployment.config.policy_version}.")
