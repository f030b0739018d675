"""Calls to AWS Cloud Map: off the event loop, paced, retried, and with errors that are safe to show."""

import asyncio
import logging
import math
import os
import re
import threading
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from concurrent.futures import ThreadPoolExecutor
from functools import lru_cache, partial
from typing import Any

from longwatch import Context
from longwatch.controllers.cloudmap.pacing import book_turn
from longwatch.controllers.cloudmap.rules.instances import Attributes, Service, is_same_name, reference_to
from longwatch.controllers.cloudmap.rules.objects import CloudMapSettings
from longwatch.kube import Backoff, Json

_THREADS = 32
_ATTEMPTS = 4
# How long a step waits for the rate limits. It is half of a plan's lifetime, so that the step can still
# return the operations that it started before its plan goes stale.
_PATIENCE = 15.0
# Polling an operation can always be left to the next pass, so it must not use up the time that writes need.
_POLL_PATIENCE = 1.0
_THROTTLED = {"ThrottlingException", "Throttling", "RequestLimitExceeded", "TooManyRequestsException"}
_SERVICE_ARN = re.compile(r"arn:.*:service/(srv-[a-z0-9]{1,60})")
_HINTS = {
    "NoRegionError": "set --aws-region or AWS_REGION",
    "NoCredentialsError": "give the worker AWS credentials",
    "EndpointConnectionError": "Cloud Map cannot be reached",
    "InvalidSignatureException": "check the worker's AWS credentials and clock",
    "UnrecognizedClientException": "check the worker's AWS credentials",
}

_executor = ThreadPoolExecutor(_THREADS, thread_name_prefix="cloudmap")
_connecting = threading.Lock()
# Many VirtualNodes ask for the same pages of namespaces and services, which have the lowest rate limits.
_unsent: dict[object, asyncio.Task[Json]] = {}


class CloudMapError(Exception):
    """A failed call. `code` is AWS's error code, and `transient` says that a retry may succeed."""

    def __init__(self, text: str, code: str = "", *, transient: bool = False) -> None:
        super().__init__(text)
        self.code, self.transient = code, transient


class Deferred(CloudMapError):
    """The call is left to a later pass, usually because too many others are waiting for the rate limit."""


class CloudMap:
    """One step's access to Cloud Map."""

    def __init__(self, ctx: Context) -> None:
        self._ctx, self._settings = ctx, ctx.settings(CloudMapSettings)
        self._deadline = time.monotonic() + _PATIENCE

    async def write(self, description: str, action: str, **parameters: Any) -> Json | None:
        """Send a write and return the answer, or None in `longwatch plan`. A stale plan stops retries too."""
        send = partial(self._send, action, parameters)
        attempt = partial(self._ctx.external, description, send)
        answer: Json | None = await self._retried(action, attempt, self._deadline)
        return answer

    async def namespaces(self, name: str) -> list[Json]:
        """Every namespace of this name, including those that other accounts share with this one."""
        pages = await self._pages("ListNamespaces", Filters=[_filter("NAME", name)])
        return [found for page in pages for found in page["Namespaces"] if found["Name"] == name]

    async def service_by_arn(self, arn: str, namespaces: list[Json], name: str) -> Service | None:
        """The service with this ARN, provided that it has this name and is in one of these namespaces."""
        if not namespaces or not (parts := _SERVICE_ARN.fullmatch(arn)):
            return None
        wanted = reference_to(
            {"Id": parts[1], "Arn": arn, "ResourceOwner": namespaces[0].get("ResourceOwner")}
        )
        try:
            found = (await self._read("GetService", Id=wanted))["Service"]
        except CloudMapError as error:
            # Anyone can edit the annotation that the ARN came from, so a refusal only means that it is wrong.
            if error.transient or isinstance(error, Deferred):
                raise
            return None
        homes = (each for each in namespaces if each["Id"] == found.get("NamespaceId"))
        return service_from(found) if any(is_same_name(found["Name"], name, each) for each in homes) else None

    async def service(self, namespace: Json, name: str) -> Service | None:
        """Search one namespace for the service of this name."""
        filters = [_filter("NAMESPACE_ID", reference_to(namespace))]
        async for page in self._each_page("ListServices", Filters=filters):
            for summary in page["Services"]:
                if is_same_name(summary["Name"], name, namespace):
                    # A summary names neither the creator nor the namespace, and moto ignores the filter.
                    found = (await self._read("GetService", Id=reference_to(summary)))["Service"]
                    if found.get("NamespaceId", namespace["Id"]) == namespace["Id"]:
                        return service_from(found)
        return None

    async def instances(self, service: Service) -> dict[str, Attributes]:
        pages = await self._pages("ListInstances", ServiceId=service.reference)
        return {found["Id"]: found.get("Attributes", {}) for page in pages for found in page["Instances"]}

    async def health(self, service: Service) -> dict[str, str] | None:
        """Each instance's health status, or None if Cloud Map cannot tell yet."""
        try:
            pages = await self._pages("GetInstancesHealthStatus", ServiceId=service.reference)
        except CloudMapError as error:
            if error.code != "InstanceNotFound":  # A new instance has no health for a moment.
                raise
            return None
        return {address: status for page in pages for address, status in page.get("Status", {}).items()}

    async def unfinished_operations(self, service: Service) -> list[str]:
        statuses = ("SUBMITTED", "PENDING")
        filters = [_filter("SERVICE_ID", service.id), _filter("STATUS", *statuses)]
        pages = await self._pages("ListOperations", Filters=filters)
        return [found["Id"] for page in pages for found in page["Operations"] if found["Status"] in statuses]

    async def operation(self, service: Service, id: str) -> Json | None:
        """One of the service's operations, or None if Cloud Map no longer knows it."""
        owner = {"OwnerAccount": service.owner} if service.owner else {}
        try:
            answer = await self._read(
                "GetOperation", time.monotonic() + _POLL_PATIENCE, OperationId=id, **owner
            )
        except CloudMapError as error:
            if error.code != "OperationNotFound":
                raise
            return None
        found: Json = answer["Operation"]
        return found

    async def _pages(self, action: str, **parameters: Any) -> list[Json]:
        return [page async for page in self._each_page(action, **parameters)]

    async def _each_page(self, action: str, **parameters: Any) -> AsyncIterator[Json]:
        yield (page := await self._shared_read(action, self._deadline, MaxResults=100, **parameters))
        # Later pages wait as long as they must. Otherwise a long list would start again in every pass.
        while token := page.get("NextToken"):
            page = await self._shared_read(action, math.inf, MaxResults=100, NextToken=token, **parameters)
            yield page

    async def _shared_read(self, action: str, send_by: float, **parameters: Any) -> Json:
        """Join an equal call that still waits for its turn, and so will be as fresh as one's own."""
        call = (asyncio.get_running_loop(), self._settings.aws_region, action, repr(parameters))

        def close(task: asyncio.Task[Json]) -> None:
            if _unsent.get(call) is task:
                del _unsent[call]
            if task.done() and not task.cancelled():
                task.exception()  # All of its callers may have been cancelled.

        async def attempt() -> Json:
            close(task)
            return await self._send(action, parameters)

        if call not in _unsent:
            _unsent[call] = task = asyncio.create_task(self._retried(action, attempt, send_by))
            task.add_done_callback(close)
        return await asyncio.shield(_unsent[call])

    async def _read(self, action: str, send_by: float | None = None, **parameters: Any) -> Json:
        attempt = partial(self._send, action, parameters)
        answer: Json = await self._retried(action, attempt, send_by or self._deadline)
        return answer

    async def _retried(self, action: str, attempt: Callable[[], Awaitable[Any]], send_by: float) -> Any:
        """Raises Deferred if the action's rate limit would hold the call back past the time `send_by`."""
        rate, failures, backoff = self._settings.cloudmap_rate, 0, Backoff(first=0.1, longest=2)
        while True:
            if (wait := book_turn(action, rate, send_by)) is None:
                raise Deferred(f"{action} has too many calls waiting at --cloudmap-rate {rate:g}")
            await asyncio.sleep(wait)
            try:
                return await attempt()
            except CloudMapError as error:
                failures += 1
                if not error.transient or failures == _ATTEMPTS or time.monotonic() > self._deadline:
                    raise
            await backoff.wait()

    async def _send(self, action: str, parameters: Json) -> Json:
        call = partial(_call, self._settings.aws_region, action, parameters)
        return await asyncio.get_running_loop().run_in_executor(_executor, call)


def service_from(found: Json) -> Service:
    return Service(
        found["Id"],
        found.get("Arn", ""),
        found.get("CreatorRequestId", ""),
        custom_health="HealthCheckCustomConfig" in found,
        owner=found.get("ResourceOwner", ""),
        record_types=tuple(record["Type"] for record in found.get("DnsConfig", {}).get("DnsRecords", ())),
    )


def _filter(name: str, *values: str) -> Json:
    return {"Name": name, "Values": list(values), "Condition": "EQ" if len(values) == 1 else "IN"}


def _call(region: str, action: str, parameters: Json) -> Json:
    from botocore import xform_name

    client = None
    try:
        with _connecting:
            environment = frozenset(item for item in os.environ.items() if item[0].startswith("AWS_"))
            client = _client(region or os.environ.get("AWS_REGION"), environment)
        answer: Json = getattr(client, xform_name(action))(**parameters)
        return answer
    except Exception as error:
        safe = _without_secrets(action, error, client)
    # Raising outside the `except` block keeps the SDK's exception from being attached as context.
    raise safe


@lru_cache(maxsize=4)
def _client(region: str | None, _environment: object) -> Any:
    import boto3
    from botocore.config import Config
    from botocore.exceptions import NoCredentialsError

    # botocore's debug lines contain signed requests, and its warnings can quote a credential helper's output.
    if (logger := logging.getLogger("botocore")).level == logging.NOTSET:
        logger.setLevel(logging.ERROR)
    session = boto3.Session(region_name=region or None)
    if not session.get_credentials():
        raise NoCredentialsError  # A client that is created without credentials never looks for them again.
    # The SDK's own retries could send a write long after its plan went stale.
    config = Config(
        retries={"total_max_attempts": 1}, connect_timeout=5, read_timeout=10, max_pool_connections=_THREADS
    )
    return session.client("servicediscovery", config=config)


def _without_secrets(action: str, error: Exception, client: Any) -> CloudMapError:
    """Convert an SDK error, keeping only Cloud Map's own messages. Others can quote a header or a key."""
    from botocore import exceptions

    code, message = type(error).__name__, ""
    transient = isinstance(error, exceptions.ConnectionError | exceptions.HTTPClientError)
    if isinstance(error, exceptions.ClientError):
        code = error.response.get("Error", {}).get("Code", code)
        status = error.response.get("ResponseMetadata", {}).get("HTTPStatusCode", 0)
        transient = code in _THROTTLED or status == 429 or status >= 500
        known = {shape.name for shape in client.meta.service_model.error_shapes} if client else set()
        if code in known or code == "AccessDeniedException":
            message = error.response["Error"].get("Message", "")
    text = ": ".join(filter(None, (f"{action} failed", code, message or _HINTS.get(code))))
    return CloudMapError(text, code, transient=transient)
