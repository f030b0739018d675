"""A controller whose keys hang as their ConfigMap says, or else create a ConfigMap to show that they ran."""

import asyncio

from longwatch import Context, Controller, Right, Watch
from longwatch.kube import CONFIG_MAP, SECRET

HANGS = "benchmark.longwatch/hangs"


async def reconcile(ctx: Context) -> None:
    source = await ctx.kube.get(CONFIG_MAP, ctx.name, ctx.namespace)
    how = source["metadata"]["labels"][HANGS] if source else ""
    if how == "step":
        await asyncio.Event().wait()
    elif how == "requests":
        metadata = {"generateName": "held-", "namespace": ctx.namespace}
        await ctx.each(range(40), lambda _: ctx.kube.create(SECRET, {"metadata": metadata}))
    else:
        await ctx.kube.apply(
            CONFIG_MAP, {"metadata": {"name": f"served-{ctx.name}", "namespace": ctx.namespace}}
        )


controller = Controller(
    "hanger",
    watches=[Watch(CONFIG_MAP, label_selector=HANGS)],
    reconcile=reconcile,
    rights=[Right(CONFIG_MAP, "get create patch"), Right(SECRET, "create")],
)
