"""Plumbing that is not particular to lending."""
