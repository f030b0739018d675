"""`longwatch plan` hides a Secret's values where a pass has copied them."""

import base64

import pytest

from longwatch import Done
from longwatch.dry_run.engine import dry_run
from longwatch.kube import CONFIG_MAP, SECRET


@pytest.mark.promise(name="credentials")
@pytest.mark.parametrize("source", ["get", "list", "write"])
async def test_a_value_that_is_copied_out_of_a_secret_is_hidden(script, kube, namespace, source):
    password = "correct-horse"
    encoded = base64.b64encode(f"{password}\n".encode()).decode()
    metadata = {"name": "s", "namespace": namespace}
    secret = {"metadata": metadata, "stringData": {"password": f"{password}\n", "user": "ad", "none": ""}}
    await kube.create(SECRET, secret)

    async def copy(ctx):
        data = {"url": f"postgres://ad:{password}@db/admin", "encoded": encoded}
        await ctx.kube.patch(CONFIG_MAP, "c", namespace, {"data": data})
        if source == "get":
            await ctx.kube.get(SECRET, "s", namespace)
        elif source == "list":
            await ctx.kube.list(SECRET, namespace)
        else:
            await ctx.kube.create(SECRET, secret)
        await ctx.external(f"log in with {password}", lambda: pytest.fail("an external write was made"))
        return Done(f"copied {password}")

    script.action = copy
    result = await dry_run(script.controller, script.key(), kube)

    assert (result.outcome, result.message) == ("done", "copied (hidden)")
    assert result.skipped[0].body["data"] == {
        "url": "postgres://(hidden):(hidden)@db/admin",
        "encoded": "(hidden)",
    }
    assert password not in repr(result)
