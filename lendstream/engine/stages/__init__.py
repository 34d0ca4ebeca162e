"""The stages of a step, in order: routing, applicants (with journeys), features, entities, scoring, contacts."""
