"""The people who apply: their circumstances, the traits that no log shows, households and fraud rings."""

import numpy as np
from numpy.random import Generator

from lendstream.simulator.lender.sampling import Array, Columns, around, happens, pick, sigmoid

# Region: share of people, time zone, usual hours from UTC.
REGIONS = {
    "northeast": (0.19, "America/New_York", -5),
    "southeast": (0.25, "America/New_York", -5),
    "midwest": (0.20, "America/Chicago", -6),
    "south": (0.13, "America/Chicago", -6),
    "mountain": (0.07, "America/Denver", -7),
    "pacific": (0.155, "America/Los_Angeles", -8),
    "hawaii": (0.005, "Pacific/Honolulu", -10),
}
RING_SHARE = 0.02
RING_SIZES = (4, 12)
_HOUSEHOLD_SHARE = 0.08
_KIOSK_SHARE = 0.004
_INDUSTRIES = "retail", "health", "transport", "hospitality", "construction", "office", "education", "factory", "care"


def draw_people(rng: Generator, first: int, count: int) -> Columns:
    """People, numbered from `first`. `reliability` and `character` are hidden; `ring` is -1 for the honest."""
    people = {"person": first + np.arange(count), "reliability": rng.normal(size=count)}
    people["character"] = rng.normal(size=count)
    people["ring"] = _draw_rings(rng, first, count)
    people |= _circumstances(rng, people["reliability"])
    people |= _identifiers(rng, people["ring"], first)
    return people


def _circumstances(rng: Generator, reliability: Array) -> Columns:
    count = len(reliability)
    age = np.minimum(18 + rng.gamma(3.2, 6, count) * np.exp(0.08 * reliability), 80).round()
    gender = pick(rng, {"female": 0.48, "male": 0.52}, count)
    education = pick(rng, {"none": 0.08, "high_school": 0.42, "college": 0.27, "degree": 0.23}, count)
    employment = pick(rng, {"full_time": 0.62, "part_time": 0.14, "self_employed": 0.12, "gig": 0.12}, count)
    employment = np.where(happens(rng, sigmoid(-3 - 0.6 * reliability)), "unemployed", employment)
    employment = np.where(age > 66, "retired", employment)
    log_income = (
        0.12 * reliability
        + 0.25 * (education == "degree")
        + 0.08 * (gender == "male")
        + 0.008 * (np.minimum(age, 50) - 35)
        - 0.45 * np.isin(employment, ["part_time", "gig", "retired"])
        - 0.8 * (employment == "unemployed")
    )
    partnered = happens(rng, sigmoid((age - 38) / 12))
    owns = happens(rng, sigmoid(-1.2 + (age - 38) / 14 + 0.4 * reliability))
    region = rng.choice(len(REGIONS), count, p=[share for share, _, _ in REGIONS.values()])
    return {
        "age": age,
        "gender": gender,
        "marital_status": np.where(partnered, pick(rng, {"married": 0.78, "divorced": 0.22}, count), "single"),
        "dependants": rng.poisson(0.4 + 0.9 * partnered),
        "education": education,
        "employment": employment,
        "industry": rng.choice(_INDUSTRIES, count),
        "true_income": around(rng, 3100 * np.exp(log_income), 0.35, count),
        "housing": np.where(owns, "own", pick(rng, {"rent": 0.76, "family": 0.21, "other": 0.03}, count)),
        "region": np.array(list(REGIONS))[region],
        "time_zone": np.array([zone for _, zone, _ in REGIONS.values()])[region],
        "utc_offset_hours": np.array([hours for _, _, hours in REGIONS.values()])[region],
        "device_type": np.where(
            happens(rng, sigmoid(0.7 - (age - 38) / 18)), "mobile", pick(rng, {"desktop": 0.85, "tablet": 0.15}, count)
        ),
    }


def _draw_rings(rng: Generator, first: int, count: int) -> Array:
    """Each person's ring, named by the number of one of its members."""
    ring = np.full(count, -1)
    free = rng.permutation(count)
    smallest, largest = RING_SIZES
    for size in rng.integers(smallest, largest + 1, round(count * RING_SHARE / np.mean(RING_SIZES))):
        members, free = free[:size], free[size:]
        ring[members] = first + members[0]
    return ring


def _identifiers(rng: Generator, ring: Array, first: int) -> Columns:
    """Devices, phones and accounts. Fraud rings share them, and so do households and users of a public computer."""
    count = len(ring)
    relative = rng.permutation(count)
    in_household = (rng.random(count) < _HOUSEHOLD_SHARE) & (ring < 0) & (ring[relative] < 0)
    identifiers = {}
    for name, household_use, ring_use in ("device_id", 0.8, 0.85), ("phone", 0.15, 0.4), ("bank_account", 0.35, 0.6):
        own = rng.integers(10**11, 10**12, count)
        values = np.where(in_household & (rng.random(count) < household_use), own[relative], own)
        shares = np.flatnonzero((ring >= 0) & (rng.random(count) < ring_use))
        # A ring has a main one and a spare.
        values[shares] = own[ring[shares] - first] ^ np.where(rng.random(len(shares)) < 0.25, 0x5BD1E995, 0)
        identifiers[name] = values
    identifiers["device_id"][rng.random(count) < _KIOSK_SHARE] = rng.integers(10**11, 10**12)
    return identifiers
