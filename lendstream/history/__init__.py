"""Event logs on disk: reading, writing, importing, and their labels."""
