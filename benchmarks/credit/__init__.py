"""The credit model against its rivals. See benchmarks/README.md."""
