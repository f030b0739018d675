"""What the deployment tests share."""

import asyncio
import uuid
from contextlib import asynccontextmanager

import aiohttp
import yaml
from click.testing import CliRunner

from longwatch.cli import longwatch
from longwatch.kube import NAMESPACE, Kind
from longwatch.process import children
from longwatch.service import Service, ServiceOptions
from longwatch.testing import eventually
from tests.controllers.cordon.objects import create_autoscaler, create_budget, create_pod
from tests.support.processes import ROOT

CHART = ROOT / "deploy" / "chart"
SERVICE_ACCOUNT = Kind("v1", "ServiceAccount", "serviceaccounts")


async def protect_a_pod(kube, namespace, node):
    await create_pod(kube, namespace, "web-1", node)
    await create_budget(kube, namespace)
    await create_autoscaler(kube, namespace)


async def new_namespace(kube, **labels):
    name = f"test-{uuid.uuid4().hex[:8]}"
    await kube.create(NAMESPACE, {"metadata": {"name": name, "labels": labels}})
    return name


def rbac(*arguments):
    result = CliRunner().invoke(longwatch, ["rbac", *arguments], catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result.stdout


def grants(manifests):
    """Each single right in the roles, as (namespace or None, group, resource, name or None, verb)."""
    return {
        (role["metadata"].get("namespace"), group, resource, name, verb)
        for role in manifests
        if role["kind"] in ("Role", "ClusterRole")
        for rule in role["rules"]
        for group in rule["apiGroups"]
        for resource in rule["resources"]
        for name in rule.get("resourceNames", [None])
        for verb in rule["verbs"]
    }


def documents(text):
    return [document for document in yaml.safe_load_all(text) if document]


def helm(stack, *arguments, values=None):
    """Run helm on the local stack, and return its CompletedProcess."""
    given = [] if values is None else ["--values", "-"]
    command = [stack.binary("helm"), *arguments, *given]
    return children.run(command, env=stack.env(), input=yaml.safe_dump(values), timeout=120)


def kubeconfig_of(stack, namespace, account, folder):
    """A kubeconfig with a token of the service account, as its pods would be given."""
    config = yaml.safe_load(stack.kubeconfig.read_text())
    token = stack.kubectl("create", "token", account, "-n", namespace).stdout.strip()
    config["users"][0]["user"] = {"token": token}
    path = folder / f"{namespace}-{account}.kubeconfig"
    path.write_text(yaml.safe_dump(config))
    return path


@asynccontextmanager
async def serving(controllers, **options):
    """The service of `longwatch run` in this process. Needs the `stack_environment` fixture."""
    task = asyncio.create_task(Service(ServiceOptions(controllers, **options)).run())
    try:
        yield
    finally:
        task.cancel()
        await asyncio.wait([task])
        if not task.cancelled():
            task.result()


async def fetch(port, path, host="127.0.0.1"):
    """The status and the text. While nothing listens, an AssertionError, which is "not yet"."""
    try:
        async with aiohttp.request("GET", f"http://{host}:{port}{path}") as answer:
            return answer.status, await answer.text()
    except aiohttp.ClientConnectorError as error:
        raise AssertionError(str(error)) from None


async def readiness(port, status, saying=""):
    """Wait until /readyz answers so, and return its text."""

    async def check():
        answer = await fetch(port, "/readyz")
        assert answer[0] == status, answer
        assert saying in answer[1]
        return answer[1]

    return await eventually(check, 60)
