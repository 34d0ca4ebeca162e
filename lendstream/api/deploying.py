"""Changes what the running workers serve."""

from lendstream._util.progress import notice
from lendstream.api.arguments import ConfigLike, PathLike, as_config
from lendstream.config.kafka import KafkaSettings
from lendstream.config.policy import Policy
from lendstream.engine.deployment import Deployment
from lendstream.engine.policy.checks import check_config, config_warnings
from lendstream.errors import UserError
from lendstream.models.bundle import Bundle, as_bundle
from lendstream.streams.bundles import fetch_bundle
from lendstream.streams.deployments import change_deployment, latest_deployment


def promote(
    bundle: Bundle | PathLike | None = None,
    config: ConfigLike = None,
    *,
    broker: str | None = None,
    prefix: str | None = None,
    accept_incomplete: bool = False,
    wait: float = 60,
) -> Deployment:
    """Has the running workers score with another bundle, decide by another config, or both.

    It returns the new deployment once they follow it, which may take `wait` seconds. Kafka's other settings come
    from the environment, as they do for the commands.
    """
    if bundle is None and config is None:
        raise UserError("name a bundle, or a config, or both.")
    settings = KafkaSettings.load(broker=broker, prefix=prefix)
    new_bundle, new_config = (
        None if bundle is None else as_bundle(bundle),
        None if config is None else as_config(config),
    )
    serving = latest_deployment(settings)
    given = new_config.model_fields_set if new_config else set()
    if given and "policy" not in given and serving.config.policy != Policy():
        raise UserError(
            f"{config if isinstance(config, PathLike) else 'The config'} has no [policy], so promoting it would drop "
            "the cut-offs and rules that are in force. A config replaces the one before it whole: copy the policy "
            "into it, or add an empty [policy] to drop it."
        )
    champion = new_bundle or fetch_bundle(settings, serving.champion.version)
    if new_config and not new_bundle:
        check_config(champion, new_config)
    deployment = change_deployment(
        settings,
        lambda current: current.promote(new_bundle, new_config, accept_incomplete=accept_incomplete),
        new_bundle,
        wait_s=wait,
    )
    for warning in config_warnings(champion, deployment.config):
        notice(warning)
    return deployment


def shadow(
    bundle: Bundle | PathLike | None, *, broker: str | None = None, prefix: str | None = None, wait: float = 60
) -> Deployment:
    """Has the workers also score each application with a challenger, which decides nothing. None stops it."""
    challenger, settings = (
        None if bundle is None else as_bundle(bundle),
        KafkaSettings.load(broker=broker, prefix=prefix),
    )
    return change_deployment(settings, lambda current: current.shadow(challenger), challenger, wait_s=wait)
