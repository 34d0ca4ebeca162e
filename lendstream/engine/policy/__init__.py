"""The lender's rules: credit decisions, intervention triggers, and the gate that every contact passes."""
