"""The solver for many independent problems. It processes them in batches, with no Python call per problem."""
