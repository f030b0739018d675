"""The cloudmap controller's decisions, as pure functions."""
