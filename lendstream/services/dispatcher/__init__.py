"""Posts interventions to the lender's webhook."""
