"""Real-time credit and drop-off scoring for online lenders."""
