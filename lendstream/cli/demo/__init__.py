"""The parts of `lendstream demo`."""
