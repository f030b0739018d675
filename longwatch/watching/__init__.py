"""The parts of the watcher: what it remembers, which keys an event wakes, and how signals leave."""
