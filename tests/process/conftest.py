from tests.deploy.conftest import embedded_port, node, ports, stack_environment  # noqa: F401
