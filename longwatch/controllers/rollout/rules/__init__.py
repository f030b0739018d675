"""The rollout controller's decisions, as pure functions of the objects that a step has read."""
