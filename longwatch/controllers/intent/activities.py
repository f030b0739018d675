"""The intent controller's one step. It writes nothing to the cluster but Events."""

from dataclasses import replace

from longwatch import Context
from longwatch.controllers.intent.observed import observe
from longwatch.controllers.intent.rules import records as rules
from longwatch.controllers.intent.rules.records import INTENT, Intent, IntentSettings, Reading, Refusal


async def read_intent(ctx: Context) -> Reading:
    settings = ctx.settings(IntentSettings)
    reading = Reading(settings.planner_task_queue, settings.planner_timeout.total_seconds())
    intent = await ctx.kube.get(INTENT, ctx.name, ctx.namespace, model=Intent)
    if not intent:
        return reading
    try:
        record = rules.record_of(intent, allow_cross_namespace=settings.allow_cross_namespace_targets)
    except Refusal as refusal:
        await ctx.fault(intent, refusal.reason, str(refusal))
        return replace(reading, uid=intent.metadata.uid)
    for profile in rules.repeated_profiles(intent):
        message = f"several objectives are measured by {profile}, and only the last counts"
        await ctx.fault(intent, "RepeatedObjective", message)
    observed = await observe(ctx, intent, record) if settings.intent_observe else None
    return replace(reading, uid=intent.metadata.uid, record=record, observed=observed)
