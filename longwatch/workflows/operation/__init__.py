"""An operation's workflow: its lifecycle and its steps."""
