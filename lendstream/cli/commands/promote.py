from pathlib import Path

from lendstream.cli.options import DEFAULT_KAFKA, KafkaOptions


def run(
    bundle: Path | None = None,
    /,
    *,
    config: Path | None = None,
    accept_incomplete: bool = False,
    wait: float = 60,
    kafka: KafkaOptions = DEFAULT_KAFKA,
) -> None:
    """Have the running workers score with another bundle, decide by another config, or both, with no restart.

    State, pause and contact history stay as they are.

    Parameters
    ----------
    bundle
        The folder that `lendstream train` wrote. Without it, the bundle stays.
    config
        A TOML file with the policy, the fields and the engine's settings. Without it, they stay.
    accept_incomplete
        Promote although the state lacks history that its features need. Scores name those features.
    wait
        Seconds to wait for the workers to confirm.
    """
    from lendstream._util.progress import notice
    from lendstream.config import load_config
    from lendstream.config.policy import Policy
    from lendstream.engine.policy.checks import check_config, config_warnings
    from lendstream.errors import UserError
    from lendstream.models.bundle import Bundle
    from lendstream.streams.bundles import fetch_bundle
    from lendstream.streams.deployments import change_deployment, latest_deployment

    if not (bundle or config):
        raise UserError("name a bundle, or pass --config, or both.")
    settings = kafka.settings()
    new_bundle, new_config = Bundle.load(bundle) if bundle else None, load_config(config) if config else None
    serving = latest_deployment(settings)
    given = new_config.model_fields_set if new_config else set()
    if given and "policy" not in given and serving.config.policy != Policy():
        raise UserError(
            f"{config} has no [policy], so promoting it would drop the cut-offs and rules that are in force. "
            "A config replaces the one before it whole: copy the policy into it, or add an empty [policy] to drop it."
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
    undo = "`lendstream rollback` goes back." if new_bundle else "Promote the earlier config to go back."
    notice(f"Bundle {deployment.champion.version} is serving, under policy {deployment.config.policy_version}. {undo}")
