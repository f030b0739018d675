"""What a long-running process needs: connections, probes, metrics, logs and shutdown."""
