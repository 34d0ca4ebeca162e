"""The functions that `import lendstream` offers, and that the commands call. They accept objects or their paths."""
