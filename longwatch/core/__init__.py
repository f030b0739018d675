"""Declarations, outcomes, keys, settings and stored formats. Nothing here does I/O."""
