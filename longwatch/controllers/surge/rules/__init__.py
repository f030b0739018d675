"""The surge controller's decisions, as pure functions."""
