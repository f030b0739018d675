"""The rollout controller's steps: `picking` for the pass; `drain`, `gates` and `stages` for the operation."""
