"""Everything that speaks Kafka: the Faust worker, topics, commits and the subscriber."""
