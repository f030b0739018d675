import os


def seeds(default):
    """The seeds in SOAK_SEEDS, which is written as in `7` or `1-20,25`."""
    spans = [part.split("-") for part in os.environ.get("SOAK_SEEDS", default).split(",")]
    return [seed for span in spans for seed in range(int(span[0]), int(span[-1]) + 1)]
