"""The drop-off model beside its baselines, on public logs."""
