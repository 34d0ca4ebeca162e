from pathlib import Path
from typing import Literal

from lendstream.cli.options import DEFAULT_KAFKA, KafkaOptions


def run(
    *,
    bundle: Path | None = None,
    config: Path | None = None,
    service: Literal["operator", "worker", "ingest", "gateway", "dispatch", "record", "monitor"] = "operator",
    json: bool = False,
    kafka: KafkaOptions = DEFAULT_KAFKA,
) -> None:
    """Check a config against a bundle, and a cluster's fitness. It changes nothing, and exits 1 if a check fails.

    The cluster is checked only if --broker or LENDSTREAM_BROKER names one: its version, this user's ACLs, the topics'
    settings, whether `promote` would accept the bundle and the config, and whether the workers are warm.

    Parameters
    ----------
    bundle
        The folder that `lendstream train` wrote. On a cluster, the default is the one that serves.
    config
        A TOML file with the policy. On a cluster, the default is the one in force.
    service
        Whose ACLs this user should have, as `lendstream acls` lists them.
    json
        Print JSON Lines.
    """
    import msgspec

    from lendstream.analysis.fitness import check_fitness
    from lendstream.errors import UserError

    settings = kafka.settings() if kafka.names_broker() else None
    if not (bundle or config or settings):
        raise UserError("name something to check: --bundle, --config or --broker.")
    failed = []
    for finding in check_fitness(bundle, config, settings, service):
        line = f"{finding.result:<8} {finding.check:<11} {finding.detail}"
        print(msgspec.json.encode(finding).decode() if json else line, flush=True)
        if finding.result == "failed":
            failed.append(finding.check)
    if failed:
        raise UserError(f"these checks failed: {', '.join(failed)}.")
