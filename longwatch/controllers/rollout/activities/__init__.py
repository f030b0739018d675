"""The rollout controller's steps: `picking` is the pass's, and `phases` leads to the operation's."""
