from longwatch.testing import eventually  # noqa: F401
