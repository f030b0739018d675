"""Controllers that do as their ConfigMap says, and help with comparing a command's output."""

import asyncio
import re
import textwrap
from datetime import timedelta

from temporalio import workflow

from longwatch import Again, Context, Controller, Done, Failed, Gone, KeyWorkflow, Right, Settings, Watch
from longwatch.client.visibility import open_keys
from longwatch.kube import CONFIG_MAP, EVENT

HOSTILE = "\x1b[2J[bold]x[/bold] `a` <img src=x> [link](http://127.0.0.1:1/) **b** | \u202e\\"
HOSTILE_AS_SHOWN = HOSTILE.replace("\x1b", " ").replace("\u202e", " ")
PUPPET = "tests.cli.obedient:puppet"
# Any attempt to connect fails on this setting, before a socket is opened.
NO_TEMPORAL = {"TEMPORAL_PROFILE": "no-such-profile"}

_WATCHES = [Watch(CONFIG_MAP, label_selector="oncall.test/watched")]
_RIGHTS = [Right(CONFIG_MAP, "get create patch"), Right(EVENT, "create patch")]


class PuppetSettings(Settings):
    greeting: str = "hello"


async def obey(ctx: Context):
    found = await ctx.kube.get(CONFIG_MAP, ctx.name, ctx.namespace)
    if not found:
        return Gone("it was deleted")
    data = found.get("data", {})
    if "print" in data:
        print(data["print"])
    if "write" in data:
        metadata = {"name": data["write"], "namespace": ctx.namespace}
        greeting = ctx.settings(PuppetSettings).greeting
        await ctx.kube.apply(CONFIG_MAP, {"metadata": metadata, "data": {"greeting": greeting}})
    if "fault" in data:
        await ctx.fault(found, "Misspelt", data["fault"])
    if "fail" in data:
        return Failed(data["fail"])
    return Again(timedelta(hours=1), data["again"]) if "again" in data else Done()


puppet = Controller(
    "puppet", watches=_WATCHES, reconcile=obey, rights=_RIGHTS, window=timedelta(), settings=PuppetSettings()
)


async def look(ctx: Context) -> str:
    return (await ctx.kube.get(CONFIG_MAP, ctx.name, ctx.namespace))["data"]["text"]


async def publish(ctx: Context, text: str) -> None:
    metadata = {"name": f"{ctx.name}-published", "namespace": ctx.namespace}
    await ctx.kube.apply(CONFIG_MAP, {"metadata": metadata, "data": {"text": text}})


@workflow.defn(name="Publisher", sandboxed=False)
class Publisher(KeyWorkflow):
    async def reconcile(self):
        text = await self.read(look, summary="Read the text")
        await self.write(publish, text, slow=True, summary="Publish the text")
        await self.sleep(timedelta(milliseconds=1), summary="Let readers catch up")
        return Again(timedelta(hours=1), text)


publisher = Controller(
    "publisher",
    watches=_WATCHES,
    workflow=Publisher,
    steps=[look, publish],
    rights=_RIGHTS,
    window=timedelta(),
)


async def put(kube, namespace, name, **data):
    await kube.apply(CONFIG_MAP, {"metadata": {"name": name, "namespace": namespace}, "data": data})
    return f"{namespace}/{name}"


async def listed_as(harness, *states):
    """Wait until the instance's open keys are listed in exactly these states."""
    # Commands import this module for its controllers, and should not pay for importing pytest.
    from longwatch.testing import eventually

    async def listed():
        found = [listing.state async for _, listing in open_keys(harness.client, harness.instance)]
        return sorted(found) == sorted(states)

    await eventually(listed)


async def read_only(stack, proxy):
    """A kubeconfig that goes through the proxy, and may read anything and write nothing."""
    rules = [{"apiGroups": ["*"], "resources": ["*"], "verbs": ["get", "list"]}]
    return proxy.kubeconfig_for(await asyncio.to_thread(stack.kubeconfig_for, rules))


def steady(output, **names):
    """The output with what differs from run to run replaced: `names` by their keyword, times by a word."""
    for name, value in names.items():
        output = output.replace(value, name)
    output = re.sub(r"\d{4}-\d\d-\d\dT[\d:.]+Z", "TIME", output)
    return re.sub(r"took \w+", "took DURATION", output)


def golden(text):
    return textwrap.dedent(text).lstrip("\n")


def error_line(result, code=1):
    assert result.returncode == code, result
    (line,) = result.stderr.splitlines()
    return line
