"""The pure engine: records and state in, outputs and changed state out. No I/O and no wall clock."""
