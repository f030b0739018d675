from tests.deploy.conftest import ports  # noqa: F401
