"""The synthetic lender, replay to either host, and the local broker."""
