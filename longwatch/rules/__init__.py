"""Each controller's resource models and pure decisions. No I/O, no Temporal."""
