"""The parts of a kubelet's own API that the API server calls: a container's log, and a command in it."""

import asyncio
import json
import ssl
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from fnmatch import fnmatchcase

from aiohttp import web

from longwatch.kube import POD, Json
from longwatch.kube.commands import PROTOCOL
from longwatch.local.kubelet.pods import rules_of
from longwatch.local.kubelet.rules import PodRule
from longwatch.local.kubelet.sync import Kubelet
from longwatch.local.ports import HOST


@asynccontextmanager
async def serving_api(kubelet: Kubelet, certificate: str, key: str) -> AsyncIterator[None]:
    async def find(request: web.Request) -> tuple[PodRule, Json, str]:
        namespace, name, container = (request.match_info[part] for part in ("namespace", "pod", "container"))
        pod = await kubelet.kube.get(POD, name, namespace)
        if not pod or not (machine := kubelet.machines.get(pod["spec"].get("nodeName"))):
            raise web.HTTPNotFound(text=f'pod "{name}" does not exist')
        if machine.down:
            raise web.HTTPInternalServerError(text="the node is down")
        statuses = pod["status"].get("initContainerStatuses", []) + pod["status"].get("containerStatuses", [])
        status: Json = next((status for status in statuses if status["name"] == container), {})
        return rules_of(pod, machine)[container], status, f'container "{container}" in pod "{name}"'

    async def log(request: web.Request) -> web.Response:
        rule, status, subject = await find(request)
        if request.query.get("previous") == "true" and not status.get("lastState"):
            raise web.HTTPBadRequest(text=f"previous terminated {subject} not found")
        if "containerID" not in status:
            raise web.HTTPBadRequest(text=f"{subject} is waiting to start")
        lines = rule.log.splitlines()
        kept = int(request.query.get("tailLines", len(lines)))
        text = "".join(f"{line}\n" for line in lines[max(0, len(lines) - kept) :]).encode()
        return web.Response(
            body=text[: int(request.query.get("limitBytes", len(text)))], content_type="text/plain"
        )

    async def command(request: web.Request) -> web.WebSocketResponse:
        """Nothing is run. The container's rule says what the command prints."""
        rule, status, subject = await find(request)
        if "running" not in status.get("state", {}):
            raise web.HTTPNotFound(text=f"{subject} is not running")
        line, socket = " ".join(request.query.getall("command")), web.WebSocketResponse(protocols=[PROTOCOL])
        await socket.prepare(request)
        end: Json = {"status": "Failure", "code": 500, "message": f"no rule has the command {line!r}"}
        if found := next((one for pattern, one in rule.commands.items() if fnmatchcase(line, pattern)), None):
            await asyncio.sleep(found.seconds)
            await socket.send_bytes(b"\1" + found.stdout.encode())
            await socket.send_bytes(b"\2" + found.stderr.encode())
            causes = [{"reason": "ExitCode", "message": str(found.exit_code)}]
            end = (
                {"status": "Failure", "details": {"causes": causes}}
                if found.exit_code
                else {"status": "Success"}
            )
        await socket.send_bytes(b"\3" + json.dumps(end).encode())
        await socket.close()
        return socket

    application = web.Application()
    application.router.add_get("/exec/{namespace}/{pod}/{container}", command)
    application.router.add_get("/containerLogs/{namespace}/{pod}/{container}", log)
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain(certificate, key)
    runner = web.AppRunner(application, access_log=None)
    await runner.setup()
    try:
        await web.TCPSite(runner, HOST, kubelet.port, ssl_context=tls).start()
        yield
    finally:
        await runner.cleanup()
