"""Regenerates docs/images/web-ui.png: `.venv/bin/python -m tests.ui.screenshot`."""

import asyncio
import base64

from temporalio.client import Client

from longwatch.cli.common.web_ui import workflow_url
from longwatch.controllers.cordon import cordon
from longwatch.kube import NAMESPACE, NODE, POD_DISRUPTION_BUDGET, Kube
from longwatch.local.stack import Stack
from longwatch.testing import Harness, eventually
from tests.controllers.cordon.objects import create_autoscaler, create_budget, create_pod, set_cordon
from tests.support.processes import ROOT
from tests.ui.browser import current_details, open_page

_LAYOUT = """
<body style="margin: 0; background: #f8fafc; font: 20px sans-serif">
<main style="display: inline-grid; grid-template-columns: auto auto; gap: 10px 20px; padding: 20px">
  <img src="{header}" style="grid-column: span 2">
  <div>Timeline</div><div>User Metadata: Current Details</div>
  <img src="{timeline}"><img src="{details}" style="border: 1px solid #aebed9">
</main>
"""


async def cordon_a_node(stack):
    """Returns the harness once a cordon and a later change to a budget have each had their pass."""
    harness = Harness(stack, await Client.connect(stack.temporal_address))
    harness.instance = "longwatch"
    async with await Kube.connect(stack.kubeconfig) as kube:
        await kube.create(NAMESPACE, {"metadata": {"name": "shop"}})
        await kube.create(NODE, {"metadata": {"name": "node-1"}})
        await create_budget(kube, "shop")
        await create_autoscaler(kube, "shop")
        await create_pod(kube, "shop", "web-1", "node-1")
        await harness.start(cordon.configured(cooldown="10m"))
        await set_cordon(kube, "node-1")
        await eventually(lambda: harness.status(cordon, "node-1"))
        await asyncio.sleep(8)
        await create_pod(kube, "shop", "web-2", "node-1")
        await kube.patch(POD_DISRUPTION_BUDGET, "web", "shop", {"spec": {"selector": {"matchLabels": None}}})
        await asyncio.sleep(4)
    return harness


async def photograph(page, url):
    await page.goto(url)
    timeline = page.locator("svg").filter(has_text="longwatch.cordon.match_pods").first
    await timeline.wait_for()
    heading = await page.get_by_role("heading", level=1).bounding_box()
    tabs = await page.get_by_role("tablist").first.bounding_box()
    top = heading["y"] - 5
    shots = {"header": await page.screenshot(clip=tabs | {"y": top, "height": tabs["y"] - top})}
    await page.set_viewport_size({"width": 900, "height": 1600})
    await page.reload()
    await asyncio.sleep(1)
    shots["timeline"] = await timeline.screenshot()
    await page.set_viewport_size({"width": 1320, "height": 1600})
    shots["details"] = await (await current_details(page)).screenshot()
    images = {name: "data:image/png;base64," + base64.b64encode(png).decode() for name, png in shots.items()}
    await page.goto("about:blank")
    await page.set_content(_LAYOUT.format(**images))
    await page.locator("main").screenshot(path=ROOT / "docs/images/web-ui.png")


async def main(stack):
    async with open_page(width=1460) as page:
        harness = await cordon_a_node(stack)
        await photograph(page, workflow_url(stack.ui_url, "default", "longwatch/cordon/node-1"))
        await harness.stop()


if __name__ == "__main__":
    with Stack() as started:
        asyncio.run(main(started))
