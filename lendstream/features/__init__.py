"""Velocity features: window kernels, the per-entity tape, and the search for new features."""
