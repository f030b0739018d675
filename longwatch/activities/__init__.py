"""How steps run, and each controller's reads and writes."""
