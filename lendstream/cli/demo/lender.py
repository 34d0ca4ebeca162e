"""Sets up the demo's lender: a past to learn from, a bundle, a policy, and new applicants to score."""

from dataclasses import dataclass
from pathlib import Path

from lendstream._util.progress import notice
from lendstream.config import Config, load_config
from lendstream.history.reader import History
from lendstream.models.bundle import Bundle
from lendstream.models.training import train_bundle
from lendstream.simulator.lender import simulate

POLICY = """\
# The default intervention rules apply. These cut-offs add a decision to each credit score.
[policy.cutoffs]
approve_below = 0.12
decline_from = 0.25
"""


@dataclass(frozen=True)
class DemoLender:
    folder: Path
    traffic: History
    bundle: Bundle
    bundle_path: Path
    config: Config
    config_path: Path


def set_up(folder: Path, applicants: int) -> DemoLender:
    past, traffic, bundle_path, config_path = (folder / name for name in ("past", "traffic", "bundle", "config.toml"))
    config_path.write_text(POLICY)
    config = load_config(config_path)
    notice(f"1. Simulating {applicants:,} past applicants to learn from, and {applicants // 2:,} others to score.")
    simulate(applicants, 1, past)
    simulate(applicants // 2, 2, traffic)
    notice("2. Training the credit and drop-off models.")
    bundle = train_bundle(History.open(past), config, bundle_path)
    return DemoLender(folder, History.open(traffic), bundle, bundle_path, config, config_path)
