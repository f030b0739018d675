"""What happens next on one node: gates, the drain, stages and the soak."""
