"""Which nodes go next, across all objects."""
