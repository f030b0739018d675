"""The cloudmap controller's plan, and its writes to the cluster."""

import time
from collections.abc import Iterable
from datetime import UTC, datetime

from longwatch import Context
from longwatch.controllers.cloudmap.nodes import some_node_address
from longwatch.controllers.cloudmap.rules.instances import (
    MESH_NAME,
    NODE_NAME,
    OWNER,
    Attributes,
    creation_fault,
    creation_request,
    reference_to,
)
from longwatch.controllers.cloudmap.rules.objects import (
    GATE,
    RECORD,
    SERVICE_ARN,
    VIRTUAL_NODE,
    Claim,
    CloudMapSettings,
    claim,
)
from longwatch.controllers.cloudmap.rules.progress import ADOPTION_WAIT, Gate, Job, Memory, Plan, probe_gates
from longwatch.controllers.cloudmap.survey import Inventory, Site
from longwatch.kube import POD, Json, timestamp


async def plan_endpoints(ctx: Context, memory: Memory, thorough: bool) -> Plan | None:
    """Compare the VirtualNode's pods with Cloud Map. None if it is gone or has no use for Cloud Map."""
    survey = await Inventory.read(ctx, memory, thorough=thorough)
    if not survey or not (survey.current or survey.sites or claim(survey.node, [])):
        return None
    node, settings = survey.node, ctx.settings(CloudMapSettings)
    plan = Plan(
        survey.memory,
        node.metadata.uid,
        survey.current,
        annotated_arn=node.metadata.annotations.get(SERVICE_ARN, ""),
        poll_interval=settings.cloudmap_poll_interval.total_seconds(),
        gate_delay=settings.cloudmap_gate_delay.total_seconds(),
    )
    if survey.understood:
        await _plan_writes(survey, plan)
    else:
        # Nothing is polled until the spec is fixed. The next lookup then finds what is still pending.
        plan.memory = Memory()
    for reason, message in (survey.faults | _instance_faults(survey)).items():
        await ctx.fault(node, reason, message)
    for failure in survey.failures + [site.error for site in survey.sites.values() if site.error]:
        ctx.report_error(failure)
    return plan


async def record_names(ctx: Context, names: Claim) -> None:
    annotations = {RECORD: names.record} | ({} if names.record else {SERVICE_ARN: None})
    patch = {"metadata": {"annotations": annotations, "finalizers": names.finalizers}}
    await ctx.kube.patch(
        VIRTUAL_NODE, ctx.name, ctx.namespace, patch, uid=names.uid, resource_version=names.resource_version
    )


async def annotate_service(ctx: Context, job: Job) -> None:
    if job.current:
        patch = {"metadata": {"annotations": {SERVICE_ARN: job.memory.services[job.current.place].arn}}}
        await ctx.kube.patch(VIRTUAL_NODE, ctx.name, ctx.namespace, patch, uid=job.uid)


async def set_gates(ctx: Context, gates: list[Gate]) -> None:
    async def set_gate(gate: Gate) -> None:
        condition = {
            "type": GATE,
            "status": str(gate.open),
            "reason": "InstanceHealthy" if gate.open else "InstanceNotHealthy",
            "lastTransitionTime": timestamp(datetime.now(UTC)),
        }
        await ctx.kube.patch(
            POD,
            gate.pod,
            ctx.namespace,
            {"status": {"conditions": [condition]}},
            type="strategic",
            subresource="status",
            uid=gate.uid,
            # A False that lands late must not shut a gate that has opened since.
            resource_version=None if gate.open else gate.resource_version,
        )

    await ctx.each(gates, set_gate)


async def _plan_writes(survey: Inventory, plan: Plan) -> None:
    node, home, sites, memory = survey.node, survey.home, survey.sites.values(), survey.memory
    if home and not home.service and not home.error:
        plan.create = await _creation(survey, home)
        if not plan.create:
            home.register = {}
    if survey.current and survey.registrations:
        plan.claim = claim(node, survey.registrations, marked=not survey.adopting)
    plan.to_register = sum(len(site.register) for site in sites)
    plan.to_deregister = sum(len(site.deregister) for site in sites)
    plan.to_report = sum(len(site.report) for site in sites)
    remaining = sum(len(survey.remaining(site)) for site in sites)
    plan.release = remaining < len(survey.registrations) or not (survey.current or remaining)
    plan.registered = len(survey.difference.in_place)
    no_service = home and not home.service and not plan.create
    plan.blocked = bool(survey.difference.clashes or survey.unclaimed or no_service or survey.health_unread)
    # A pod that waits for a readiness gate does not change when its node is lost or returns.
    plan.blocked |= any(pod.depends_on_node for pod in survey.pods.values())
    plan.cleaning_up = any(each != survey.current for each in survey.registrations)
    plan.failed = bool(survey.failures)
    now = time.time()
    memory.probes, plan.gates = probe_gates(
        survey.pods, survey.healthy, memory.probes, now, plan.gate_delay, survey.health_unread
    )
    if memory.verify_health_at is not None and memory.verify_health_at <= now:
        memory.verify_health_at = None


async def _creation(survey: Inventory, home: Site) -> Json | None:
    names = home.registrations[-1]
    if len(home.namespaces) > 1:
        survey.faults["AmbiguousNamespace"] = (
            f"Cloud Map has several namespaces named {names.namespace!r:.100}: "
            f"{_some(each['Id'] for each in home.namespaces)}; create the service in the one you mean, "
            f"or put its ARN in the annotation {SERVICE_ARN}"
        )
        return None
    if not home.namespaces:
        survey.faults["NamespaceNotFound"] = f"Cloud Map has no namespace {names.namespace!r:.300}; create it"
        return None
    namespace = home.namespaces[0]
    if fault := creation_fault(names.service, namespace["Type"]):
        survey.faults["CannotCreateService"] = fault
        return None
    settings = survey.ctx.settings(CloudMapSettings)
    record_type = None
    if namespace["Type"] != "HTTP":
        family = settings.cloudmap_ip_family
        ipv6 = ":" in await _some_address(survey) if family == "auto" else family == "ipv6"
        record_type = "AAAA" if ipv6 else "A"
    return creation_request(survey.node, names.service, reference_to(namespace), record_type, settings)


async def _some_address(survey: Inventory) -> str:
    return next(iter(survey.pods), "") or await some_node_address(survey.ctx.kube)


def _instance_faults(survey: Inventory) -> dict[str, str]:
    """One fault for each kind of problem. They give no counts, so that pod churn posts few new Events."""
    found, faults = survey.difference, {}
    if found.clashes:
        owners = {_registrant(stored) for stored in found.clashes.values()}
        faults["InstanceClash"] = f"selected pods' addresses are already registered by {_some(owners)}"
    if survey.unclaimed:
        outcome = (
            f"those that no other owner marks within {ADOPTION_WAIT / 60:g} min count as its own"
            if survey.adopting
            else "upgrade the controller that registered them, or deregister them if it is gone"
        )
        faults["UnclaimedInstances"] = (
            f"instances have this VirtualNode's owner names but no {OWNER}: "
            f"{_some(survey.unclaimed)}; {outcome}"
        )
    if found.left_out:
        faults["AttributesLeftOut"] = (
            "Cloud Map takes 30 attributes of printable ASCII, 5,000 characters in all and none named AWS_*; "
            f"left out: {_some(found.left_out)}"
        )
    if found.lacking:
        faults["RecordMismatch"] = f"the service's DNS records need {_some(found.lacking)}, which pods lack"
    return faults


def _registrant(stored: Attributes) -> str:
    names = f"{stored.get(NODE_NAME, 'someone')} of {stored.get(MESH_NAME, 'no mesh')}"
    return f"{names} ({stored[OWNER]})" if OWNER in stored else names


def _some(names: Iterable[str]) -> str:
    ordered = sorted(names)
    return ", ".join(ordered[:5]) + (" and more" if len(ordered) > 5 else "")
