"""Kafka's protocol, written by hand on aiokafka's connections.

No Python client gives both what the worker needs: a transaction that only a current group member can commit, and a
fetch that says how far every partition had come at one moment.
"""
