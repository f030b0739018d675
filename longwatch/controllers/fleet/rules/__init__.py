"""The decisions of `fleet`, as pure functions."""
