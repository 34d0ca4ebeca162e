"""Topic names, without their prefix."""

from typing import Final

ACTIVITY: Final = "activity"
APPLICATIONS: Final = "applications"
OUTCOMES: Final = "outcomes"
APPLICANTS: Final = "applicants"
INPUT_TOPICS: Final = (ACTIVITY, APPLICATIONS, OUTCOMES, APPLICANTS)

# Operators' commands, copied to every partition.
CONTROL: Final = "control"
# What one partition tells another: rerouted events, entity rows, queries and answers.
EXCHANGE: Final = "exchange"
SOURCE_TOPICS: Final = (*INPUT_TOPICS, CONTROL, EXCHANGE)

CREDIT_SCORES: Final = "credit-scores"
DROPOFF_SCORES: Final = "dropoff-scores"
INTERVENTIONS: Final = "interventions"
DEAD_LETTERS: Final = "dead-letters"
SHADOW_SCORES: Final = "shadow-scores"
OUTPUT_TOPICS: Final = (CREDIT_SCORES, DROPOFF_SCORES, INTERVENTIONS, DEAD_LETTERS, SHADOW_SCORES)

# Bundles on their way to the workers, keyed by version.
BUNDLES: Final = "bundles"
