"""The live fault suite: visitors use the gateway while brokers, workers and services fail."""
