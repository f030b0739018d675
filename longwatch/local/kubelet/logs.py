"""The one request of a kubelet's own API that is served: the API server's call for a container's log."""

import ssl
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from aiohttp import web

from longwatch.kube import POD, Json
from longwatch.local.kubelet.pods import rules_of
from longwatch.local.kubelet.sync import Kubelet
from longwatch.local.ports import HOST


@asynccontextmanager
async def serving_logs(kubelet: Kubelet, certificate: str, key: str) -> AsyncIterator[None]:
    async def log(request: web.Request) -> web.Response:
        namespace, name, container = (request.match_info[part] for part in ("namespace", "pod", "container"))
        pod = await kubelet.kube.get(POD, name, namespace)
        if not pod or not (machine := kubelet.machines.get(pod["spec"].get("nodeName"))):
            raise web.HTTPNotFound(text=f'pod "{name}" does not exist')
        statuses = pod["status"].get("initContainerStatuses", []) + pod["status"].get("containerStatuses", [])
        status: Json = next((status for status in statuses if status["name"] == container), {})
        subject = f'container "{container}" in pod "{name}"'
        if request.query.get("previous") == "true" and not status.get("lastState"):
            raise web.HTTPBadRequest(text=f"previous terminated {subject} not found")
        if "containerID" not in status:
            raise web.HTTPBadRequest(text=f"{subject} is waiting to start")
        lines = rules_of(pod, machine)[container].log.splitlines()
        kept = int(request.query.get("tailLines", len(lines)))
        text = "".join(f"{line}\n" for line in lines[max(0, len(lines) - kept) :]).encode()
        return web.Response(
            body=text[: int(request.query.get("limitBytes", len(text)))], content_type="text/plain"
        )

    application = web.Application()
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
