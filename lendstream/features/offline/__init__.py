"""Features as training computes them: for every application of a history at once."""
