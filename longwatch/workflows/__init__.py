"""The per-key loop, and the order of each controller's steps. No I/O."""
