"""A user's controller whose operation holds an object, and which declares its finalizer as a leftover."""

from dataclasses import replace
from functools import partial

from longwatch import Leftover, Right
from longwatch.kube import CONFIG_MAP, Finalizer, annotations_of, key_of, remove_finalizer
from tests.support import procedures

FINALIZER = Finalizer(CONFIG_MAP, "example.com/tidy")


async def reboot_while_holding(operation, job):
    namespace = operation.key.partition("/")[0]
    async with operation.holding(CONFIG_MAP, job.item, namespace):
        await procedures.reboot_a_host(operation, job)


async def leftovers(kube, settings):
    for obj in filter(FINALIZER.is_on, await kube.list(CONFIG_MAP)):
        undo = partial(remove_finalizer, kube, CONFIG_MAP, obj, FINALIZER.name)
        yield Leftover(f"ConfigMap {key_of(obj)}: free {annotations_of(obj).get('title', 'it')}", undo)


procedures.BODIES["holding"] = reboot_while_holding
controller = replace(
    procedures.controller, rights=[Right(CONFIG_MAP, "get list watch create patch")], leftovers=leftovers
)
