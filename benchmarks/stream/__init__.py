"""The worker beside plain Faust and Quix Streams, on real Kafka. Run it with `make bench`."""
