"""`longwatch uninstall` in the middle of a surge under KEDA."""

# ruff: noqa: F811

import pytest

from longwatch.controllers.eviction import EVICTION_AUTOSCALER
from longwatch.controllers.surge.rules.scalers import PAUSED_SCALE_IN, SCALED_OBJECT
from longwatch.kube import HORIZONTAL_POD_AUTOSCALER, labels_of
from tests.cli.test_uninstall import stop_long_ago, succeeded
from tests.controllers.surge.cluster import patient_surge, shop  # noqa: F401
from tests.controllers.surge.objects import count_owners, hpa, scaled_object
from tests.controllers.surge.test_surge import keda  # noqa: F401


@pytest.mark.slow
async def test_it_lowers_a_scaled_object_and_leaves_kedas_own_hpa_alone(keda, shop, kube, harness, processes):
    await shop.apply(scaled_object(0, annotations={PAUSED_SCALE_IN: "true"}))
    await shop.block()
    await shop.start(patient_surge)
    raised = await shop.surged_to(2, SCALED_OBJECT)
    await shop.surged_to(2)
    await stop_long_ago(harness, kube)
    # KEDA copies a ScaledObject's labels to its HPA, and so the record of the surge too.
    kedas = await shop.create(hpa(labels=labels_of(raised) | {"scaledobject.keda.sh/name": "web"}))

    command = ["uninstall", "--controllers=surge", f"--namespaces={shop.namespace}", "--yes"]
    succeeded(
        await processes.run(*command, "--skip-temporal"), f"ScaledObject {shop.key}: scale back from 2 to 0"
    )
    await shop.rests_at(0, SCALED_OBJECT)
    await shop.rests_at(1)
    assert count_owners(await shop.get(SCALED_OBJECT), "minReplicaCount") == [("helm", "Apply", "")]
    after = await shop.get(HORIZONTAL_POD_AUTOSCALER)
    assert (after["spec"], labels_of(after)) == (kedas["spec"], labels_of(kedas))
    assert not await kube.list(EVICTION_AUTOSCALER, shop.namespace)
