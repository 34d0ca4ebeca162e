"""Export and erasure of one person."""
