"""Drift, live accuracy, lift and the live page."""
