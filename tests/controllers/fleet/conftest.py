import pytest

from tests.controllers.fleet.hub import Hub


@pytest.fixture
async def hub(kube, namespace, harness, members):
    made = Hub(kube, namespace, harness, members)
    yield made
    await made.close()
