"""The dry run behind `longwatch plan`."""
