"""The Faust worker: it feeds the engine from Kafka, and commits what the engine does exactly once."""
