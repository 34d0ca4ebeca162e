"""Turns a lender's own topics into input events, by the mapping that also imports their files."""
