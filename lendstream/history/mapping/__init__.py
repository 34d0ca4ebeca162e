"""Turns a lender's own files into a history, as a mapping file directs."""
