"""Asking Temporal about keys and operations: signals, listings, status and the dry run."""
