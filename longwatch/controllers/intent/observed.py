"""Reads the KPIProfiles and the pods that an Intent refers to, for --intent-observe."""

from longwatch import Context
from longwatch.controllers.intent.rules.observations import (
    KPI_PROFILE,
    LONGEST_QUERY,
    MOST_PODS,
    TARGET_KINDS,
    Observed,
    Profile,
    observed_from,
    profile_from,
)
from longwatch.controllers.intent.rules.records import Intent, Record, split_reference
from longwatch.kube import POD, Json, KindMissing, OutOfScope, Selector


async def observe(ctx: Context, intent: Intent, record: Record) -> Observed:
    """Whatever is missing is reported as a fault on the Intent and left out, and the rest is returned."""
    profiles = {
        reference: profile
        for reference in record.objectives
        if (profile := await _read_profile(ctx, intent, reference))
    }
    pods = await _read_pods(ctx, intent, record)
    if len(pods) > MOST_PODS:
        await ctx.fault(intent, "TooManyPods", f"the planner gets only the target's first {MOST_PODS} pods")
    return observed_from(profiles, pods)


async def _read_profile(ctx: Context, intent: Intent, reference: str) -> Profile | None:
    found, cause = None, "does not exist"
    if not (parts := split_reference(reference, ctx.namespace or "")):
        cause = "is neither name nor namespace/name"
    else:
        try:
            found = await ctx.kube.get(KPI_PROFILE, parts[1], parts[0])
        except KindMissing:
            cause = "cannot exist, since the KPIProfile CRD is not installed"
        except OutOfScope:
            cause = "is outside --namespaces"
    if not found:
        await ctx.fault(intent, "ProfileNotFound", f"the KPIProfile {reference!r} {cause}")
        return None
    profile = profile_from(found)
    if len(profile.query + profile.endpoint) > LONGEST_QUERY:
        message = f"the query and endpoint of KPIProfile {reference!r} are over {LONGEST_QUERY:,} characters"
        await ctx.fault(intent, "ProfileTooLarge", message)
        return None
    return profile


async def _read_pods(ctx: Context, intent: Intent, record: Record) -> list[Json]:
    namespace, _, name = record.target_key.partition("/")
    kind, cause = TARGET_KINDS.get(record.target_kind), "does not exist"
    try:
        target = await ctx.kube.get(kind, name, namespace) if kind else None
    except OutOfScope:
        target, cause = None, "is outside --namespaces"
    if not target:
        await ctx.fault(intent, "TargetNotFound", f"the {record.target_kind} {record.target_key} {cause}")
        return []
    return await ctx.kube.list(POD, namespace, labels=Selector.parse(target["spec"]["selector"]))
