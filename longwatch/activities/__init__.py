"""How the engine runs a controller's step as a Temporal activity."""
