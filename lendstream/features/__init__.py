"""Velocity features: the kernels that compute them, their online and offline forms, and the search for new ones."""
