"""An HTTP front for a backend that has no Kafka client."""
