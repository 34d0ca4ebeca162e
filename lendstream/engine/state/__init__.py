"""A partition's state: its keys, its records, and the tables over its store."""
