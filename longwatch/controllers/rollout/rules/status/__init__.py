"""What people are told: the stored status, `longwatch rollout status` and `preview`."""
