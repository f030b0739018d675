"""Regenerates docs/images/node-timeline.png: `.venv/bin/python -m tests.ui.timeline`."""

import asyncio
import base64

from temporalio.client import Client

from longwatch import controllers
from longwatch.cli.common.web_ui import workflow_url
from longwatch.controllers.rollout.operation import UpdateNode
from longwatch.kube import Kube
from longwatch.local.demo.stage import MANIFESTS
from longwatch.local.stack import Stack
from longwatch.testing import Harness, Nodes, PodRule
from tests.support.processes import ROOT
from tests.ui.browser import open_page

_LAYOUT = """
<main style="display: inline-grid; gap: 10px; padding: 16px; background: #f8fafc">
  <img src="data:image/png;base64,{}"><img src="data:image/png;base64,{}" style="border: 1px solid #aebed9">
</main>
"""
_ITEM = "kernel-update/node-1"
_RULES = [
    PodRule(container="web", stop_seconds=3),
    PodRule(container="kernel-apply", seconds=4),
    PodRule(container="interrupt", reboot=True),
]


async def update_a_node(stack):
    """Takes the node of the shop's only pod through the demo's kernel update. Returns the workflow's id."""
    harness = Harness(stack, await Client.connect(stack.temporal_address))
    harness.instance = "longwatch"
    async with await Kube.connect(stack.kubeconfig) as kube:
        nodes = Nodes(kube)
        await nodes.add("node-1", rules=_RULES, reboot_seconds=8)
        stack.kubectl("apply", "-f", str(MANIFESTS / "shop.yaml"))
        stack.kubectl("rollout", "status", "--namespace=shop", "deployment/web")
        await nodes.add("node-2")
        stack.kubectl("apply", "-f", str(MANIFESTS / "kernel-update.yaml"))
        rollout = controllers.rollout.configured(rollout_agent_image="example.com/agent:1")
        await harness.start(rollout, controllers.cordon, controllers.surge)
        done = await harness.operation(UpdateNode, _ITEM, timeout=180)
        await harness.stop()
    return done["workflow_id"]


async def photograph(page, url):
    await page.goto(url)
    await page.get_by_role("button", name="Descending").click()
    timeline = page.locator("svg").filter(has_text="Uncordon").first
    await timeline.wait_for()
    await asyncio.sleep(1)
    box, heading = await timeline.bounding_box(), await page.get_by_role("heading", level=1).bounding_box()
    # The page leaves an empty band below the time axis.
    clips = (
        box | {"y": heading["y"] - 5, "height": heading["height"] + 10},
        box | {"height": box["height"] - 60},
    )
    shots = [base64.b64encode(await page.screenshot(clip=clip)).decode() for clip in clips]
    await page.goto("about:blank")
    await page.set_content(_LAYOUT.format(*shots))
    await page.locator("main").screenshot(path=ROOT / "docs/images/node-timeline.png")


async def main(stack):
    workflow_id = await update_a_node(stack)
    async with open_page(width=1400, height=1800) as page:
        await photograph(page, workflow_url(stack.ui_url, "default", workflow_id))


if __name__ == "__main__":
    with Stack() as started:
        asyncio.run(main(started))
