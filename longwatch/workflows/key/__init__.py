"""A key's workflow: its loop, its passes, and its side of its operations."""
