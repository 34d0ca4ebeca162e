"""The credit model's part of a bundle's report."""
