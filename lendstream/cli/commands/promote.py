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
    from lendstream.api.deploying import promote
    from lendstream.errors import UserError

    if not (bundle or config):
        raise UserError("name a bundle, or pass --config, or both.")
    deployment = promote(
        bundle, config, broker=kafka.broker, prefix=kafka.prefix, accept_incomplete=accept_incomplete, wait=wait
    )
    undo = "`lendstream rollback` goes back." if bundle else "Promote the earlier config to go back."
    notice(f"Bundle {deployment.champion.version} is serving, under policy {deployment.config.policy_version}. {undo}")
