import json

import pytest
from playwright.async_api import expect

from longwatch.client.keys import RemoteKey, request_pass
from longwatch.testing import eventually
from tests.cli.obedient import HOSTILE, HOSTILE_AS_SHOWN, publisher, puppet, put
from tests.ui.browser import current_details, open_page, open_tab

pytestmark = pytest.mark.browser


@pytest.fixture
async def page():
    async with open_page() as opened:
        yield opened


@pytest.fixture
def visit(page, processes):
    async def follow_the_link_of_describe(controller, key):
        result = await processes.run("describe", controller.name, key, "-o", "json")
        await page.goto(json.loads(result.stdout)["url"])

    return follow_the_link_of_describe


async def test_every_step_and_timer_has_a_summary_and_the_page_can_ask_for_a_pass(
    page, visit, kube, namespace, harness
):
    await harness.start(publisher, watcher=False)
    key = await put(kube, namespace, "a", text="all is well")
    await harness.reconcile(publisher, key)
    await visit(publisher, key)

    for step in ("longwatch.publisher.look", "Publish the text", "Let readers catch up"):
        await page.get_by_role("button", name=step).wait_for()
    await open_tab(page, "Event History")
    rows = page.locator("tbody").get_by_role("row")
    expected = {
        "Local Activity": ["Read the text"],
        "Activity Task Scheduled": ["Publish the text"],
        "Timer Started": ["Wait out the requested delay", "Let readers catch up"],
    }
    for kind, summaries in expected.items():
        for summary in summaries:
            await rows.filter(has_text=kind).filter(has_text=summary).wait_for()
        await expect(rows.filter(has_text=kind).filter(has_not_text="Summary")).to_have_text(
            [], timeout=20_000
        )

    await page.get_by_role("button", name="More Actions").click()
    await page.get_by_role("menuitem", name="Send a Signal").click()
    dialog = page.get_by_role("dialog", name="Send a Signal")
    await dialog.get_by_role("button", name="Select a signal").click()
    await dialog.get_by_role("option", name="reconcile").click()
    await dialog.get_by_role("button", name="Submit").click()

    async def second_pass():
        return (await harness.status(publisher, key))["recent"][:-1]

    (record,) = await eventually(second_pass)
    assert record["causes"] == [{"kind": "manual", "reason": "", "count": 1}]


async def test_details_outlive_continue_as_new_and_show_hostile_text_as_text(
    page, visit, kube, namespace, harness
):
    await harness.start(puppet, watcher=False)
    # Long enough that the workflow id is shortened with a "%".
    key = await put(kube, namespace, "a" * 250, write="b", fault=HOSTILE, again=f"``{HOSTILE}")
    await request_pass(harness.client, harness.instance, puppet, key, HOSTILE)
    remote = RemoteKey(harness.client, harness.instance, puppet.name, key)
    first_run = (await remote.execution()).run_id

    async def continued():
        await remote.handle.signal("ignored", "x" * 400_000)
        await remote.status()
        return (await remote.execution()).run_id != first_run

    await eventually(continued)
    await visit(puppet, key)

    await page.get_by_role("link", name="longwatch.puppet", exact=True).wait_for()
    details = await current_details(page)
    assert first_run not in page.url
    lines = [" ".join(line.split()) for line in (await details.inner_text()).splitlines() if line.strip()]
    hostile = " ".join(HOSTILE_AS_SHOWN.split())
    assert lines[0] == "State: stalled"
    assert lines[1].startswith("Error: ConfigMap ")
    assert lines[1].endswith(hostile)
    assert lines[2].startswith("Next pass: 20")
    assert lines[3].startswith("Last pass: number 1, at 20")
    assert lines[4:8] == [
        f"Woken by: manual: {hostile}",
        f"Outcome: run again later, `` {hostile}",
        "Wrote:",
        f"• apply ConfigMap {namespace}/b",
    ]
    assert await details.locator("a, img, table, em").count() == 0
