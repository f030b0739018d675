"""The workflows of the engine: a key's loop and an operation. Nothing here does I/O."""
