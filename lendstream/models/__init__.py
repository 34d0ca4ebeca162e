"""The credit and drop-off models, their bundle and their reports."""
