"""Assigns each applicant to one arm of the trial, for good."""

import hashlib
from typing import Literal

from lendstream.config.policy import Policy


def arm_of(applicant_id: str, policy: Policy) -> Literal["contact", "holdout"]:
    digest = hashlib.sha256(f"{policy.holdout_salt}\n{applicant_id}".encode()).digest()
    return "holdout" if int.from_bytes(digest[:6]) < policy.holdout * 2**48 else "contact"
