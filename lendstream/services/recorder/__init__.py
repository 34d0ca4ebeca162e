"""Copies all traffic from Kafka into a history."""
