from longwatch import Context, Controller, Done, Gone, Outcome, Right, Watch
from longwatch.kube import CONFIG_MAP, labels_of


async def greet(ctx: Context) -> Outcome:
    found = await ctx.kube.get(CONFIG_MAP, ctx.name, ctx.namespace)
    if not found or "hello" not in labels_of(found):
        return Gone()
    if found.get("data", {}).get("greeting") != (greeting := f"Hello, {ctx.name}!"):
        await ctx.kube.patch(CONFIG_MAP, ctx.name, ctx.namespace, {"data": {"greeting": greeting}})
    return Done()


watch = Watch(CONFIG_MAP, label_selector="hello")
controller = Controller("hello", watches=[watch], reconcile=greet, rights=[Right(CONFIG_MAP, "get patch")])
