"""Features as a worker computes them: each entity's recent events are kept in a store, and read at one time."""
