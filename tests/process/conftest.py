from tests.deploy.conftest import node, stack_environment  # noqa: F401
