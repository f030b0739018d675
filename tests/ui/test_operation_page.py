import json

import pytest

from longwatch.cli.common.web_ui import workflow_url
from tests.support.procedures import WAIT
from tests.ui.browser import current_details, open_page, open_tab

pytestmark = pytest.mark.browser


async def test_an_operation_is_a_timeline_of_named_steps_and_links_to_its_key(stack, fleet, processes):
    await fleet.start()
    await fleet.want("a")
    await fleet.waits("a")
    (listed,) = json.loads((await processes.run("operations", "-o", "json")).stdout)
    async with open_page() as page:
        await page.goto(workflow_url(stack.ui_url, "default", listed["workflow_id"]))
        for step in ("Begin", WAIT):
            await page.get_by_role("button", name=step).first.wait_for()
        await open_tab(page, "Pending Activities")
        await page.get_by_text("the gate of a").first.wait_for()
        details = " ".join((await (await current_details(page)).inner_text()).split())
        assert details.startswith(
            f"State: running Key: fleet {fleet.key()} Step: {WAIT} Finished steps: • Begin"
        )

        await open_tab(page, "Relationships")
        await page.get_by_role("link", name=fleet.key_handle().id).first.click()
        await page.get_by_role("heading", name=fleet.key_handle().id).wait_for()
