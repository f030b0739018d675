"""A workflow on a calendar, in a module of its own so that the sandbox can import it."""

from temporalio import workflow

from longwatch import Again, Context, Controller, KeyWorkflow, Right, Stalled, Watch
from longwatch.kube import CONFIG_MAP


async def calendar_of(ctx: Context) -> dict[str, str]:
    return (await ctx.kube.get(CONFIG_MAP, ctx.name, ctx.namespace))["data"]


def outcome_for(calendar):
    try:
        return Again.at(**calendar, message="waiting")
    except ValueError as error:
        return Stalled(str(error))


@workflow.defn
class OnACalendar(KeyWorkflow):
    async def reconcile(self):
        self.remember({"sandboxed": workflow.unsafe.in_sandbox()})
        return outcome_for(await self.read(calendar_of))


LABEL = "calendar.test/calendar"
controller = Controller(
    "calendar",
    watches=[Watch(CONFIG_MAP, label_selector=LABEL)],
    workflow=OnACalendar,
    rights=[Right(CONFIG_MAP, "get")],
)
