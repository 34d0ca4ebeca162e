"""The credit model against its rivals. See docs/credit-model.md."""
