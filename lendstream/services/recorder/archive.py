"""The deployments that a recorded history keeps, and so every policy that ever decided.

Each is a file in `deployments`. The bundles that they name are in `bundles`, under their versions.
"""

from collections.abc import Iterable
from pathlib import Path

from lendstream.config import ServingConfig
from lendstream.engine.deployment import Deployment, encode_deployment, read_deployment
from lendstream.errors import UserError

DEPLOYMENTS = "deployments"


def deployment_file(deployment: Deployment) -> tuple[Path, bytes]:
    """Its path within a history, and its content."""
    name = f"{deployment.number:06}-{deployment.champion.version}-{deployment.config.policy_version}.json"
    return Path(DEPLOYMENTS, name), encode_deployment(deployment)


def archived_deployments(folder: Path) -> list[Deployment]:
    """Oldest first."""
    deployments = []
    for path in sorted((folder / DEPLOYMENTS).glob("*.json")):
        if (deployment := read_deployment(path.read_bytes())) is None:
            raise UserError(f"{path} is not a deployment. Restore it from a copy.")
        deployments.append(deployment)
    return deployments


def archived_config(folders: Iterable[Path], policy_version: str) -> ServingConfig | None:
    """The settings behind the outputs with that `policy`, if one of these histories has them."""
    configs = (deployment.config for folder in folders for deployment in reversed(archived_deployments(folder)))
    return next((config for config in configs if config.policy_version == policy_version), None)
