"""Longwatch beside kopf and beside bare API calls, on the local stack. Run it with `make bench`."""
