"""Calls to AWS Cloud Map: off the event loop, paced, retried, and with errors that are safe to show."""

import asyncio
import logging
import os
import random
import re
import threading
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import lru_cache, partial
from typing import Any

from longwatch import Context
from longwatch.kube import Json
from longwatch.rules.cloudmap import CloudMapSettings
from longwatch.rules.cloudmap_instances import Attributes, Service

_THREADS = 32
_ATTEMPTS = 4
_BURST = 40
# Half a plan's lifetime, so that a step hands back what it began instead of going stale.
_PATIENCE = 15.0
_UNPACED = {"ListInstances", "ListOperations", "GetInstancesHealthStatus"}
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
_booked_until: dict[tuple[str, float], float] = {}


class CloudMapError(Exception):
    def __init__(self, text: str, code: str = "", *, passing: bool = False) -> None:
        super().__init__(text)
        self.code, self.passing = code, passing


class Deferred(CloudMapError):
    """The worker has too many calls waiting. This one was not sent."""


class CloudMap:
    """One step's access to Cloud Map."""

    def __init__(self, ctx: Context) -> None:
        self._ctx, self._settings = ctx, ctx.settings(CloudMapSettings)
        self._deadline = time.monotonic() + _PATIENCE

    async def write(self, description: str, action: str, **parameters: Any) -> Json | None:
        """The answer, or None in `longwatch plan`. Every attempt is checked against the plan's age."""
        send = partial(self._send, action, parameters)
        answer: Json | None = await self._retried(action, partial(self._ctx.external, description, send))
        return answer

    async def namespace(self, name: str) -> Json | None:
        return await anext(self._named("Namespaces", name), None)

    async def service(self, namespace_id: str, name: str, likely_arn: str = "") -> Service | None:
        """`likely_arn` saves the search if it is right, and does no harm if it is wrong."""
        if likely := _SERVICE_ARN.fullmatch(likely_arn):
            with suppress(CloudMapError):
                found = (await self._read("GetService", Id=likely[1]))["Service"]
                if (found["Name"], found.get("NamespaceId")) == (name, namespace_id):
                    return service_from(found)
        async for summary in self._named("Services", name, Filters=[_filter("NAMESPACE_ID", namespace_id)]):
            # A summary names neither the creator nor the namespace, and moto ignores the filter.
            found = (await self._read("GetService", Id=summary["Id"]))["Service"]
            if found.get("NamespaceId", namespace_id) == namespace_id:
                return service_from(found)
        return None

    async def instances(self, service: Service) -> dict[str, Attributes]:
        pages = await self._pages("ListInstances", ServiceId=service.id)
        return {found["Id"]: found.get("Attributes", {}) for page in pages for found in page["Instances"]}

    async def health(self, service: Service) -> dict[str, str] | None:
        """None if Cloud Map cannot tell yet."""
        try:
            pages = await self._pages("GetInstancesHealthStatus", ServiceId=service.id)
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

    async def operation(self, id: str) -> Json | None:
        try:
            found: Json = (await self._read("GetOperation", OperationId=id))["Operation"]
        except CloudMapError as error:
            if error.code != "OperationNotFound":
                raise
            return None
        return found

    async def _pages(self, action: str, **parameters: Any) -> list[Json]:
        return [page async for page in self._each_page(action, **parameters)]

    async def _named(self, things: str, name: str, **parameters: Any) -> AsyncIterator[Json]:
        async for page in self._each_page(f"List{things}", **parameters):
            for found in page[things]:
                if found["Name"] == name:
                    yield found

    async def _each_page(self, action: str, **parameters: Any) -> AsyncIterator[Json]:
        yield (page := await self._read(action, MaxResults=100, **parameters))
        while token := page.get("NextToken"):
            yield (page := await self._read(action, MaxResults=100, NextToken=token, **parameters))

    async def _read(self, action: str, **parameters: Any) -> Json:
        answer: Json = await self._retried(action, partial(self._send, action, parameters))
        return answer

    async def _retried(self, action: str, attempt: Callable[[], Awaitable[Any]]) -> Any:
        failures = 0
        while True:
            if action not in _UNPACED:
                await self._wait_for_turn(action)
            try:
                return await attempt()
            except CloudMapError as error:
                failures += 1
                if not error.passing or failures == _ATTEMPTS or time.monotonic() > self._deadline:
                    raise
            await asyncio.sleep(random.uniform(0.05, 0.15) * 2**failures)

    async def _wait_for_turn(self, action: str) -> None:
        """A token bucket for each action, shared by the process."""
        rate, now = self._settings.cloudmap_rate, time.monotonic()
        turn = max(_booked_until.get((action, rate), -float("inf")), now - _BURST / rate) + 1 / rate
        if turn > max(now, self._deadline):
            raise Deferred(f"{action} has too many calls waiting at --cloudmap-rate {rate:g}")
        _booked_until[action, rate] = turn
        await asyncio.sleep(max(turn - now, 0))

    async def _send(self, action: str, parameters: Json) -> Json:
        call = partial(_call, self._settings.aws_region, action, parameters)
        return await asyncio.get_running_loop().run_in_executor(_executor, call)


def service_from(found: Json) -> Service:
    return Service(
        found["Id"],
        found.get("Arn", ""),
        found.get("CreatorRequestId", ""),
        custom_health="HealthCheckCustomConfig" in found,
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
    # Raised out here so that the SDK's exception is not attached as context.
    raise safe


@lru_cache(maxsize=4)
def _client(region: str | None, _environment: object) -> Any:
    import boto3
    from botocore.config import Config
    from botocore.exceptions import NoCredentialsError

    # Its debug lines hold signed requests, and its warnings a credential helper's output.
    if (logger := logging.getLogger("botocore")).level == logging.NOTSET:
        logger.setLevel(logging.ERROR)
    session = boto3.Session(region_name=region or None)
    if not session.get_credentials():
        raise NoCredentialsError  # A client made now would never look for them again.
    # The SDK's own retries could send a write long after its plan went stale.
    config = Config(
        retries={"total_max_attempts": 1}, connect_timeout=5, read_timeout=10, max_pool_connections=_THREADS
    )
    return session.client("servicediscovery", config=config)


def _without_secrets(action: str, error: Exception, client: Any) -> CloudMapError:
    """Keep only Cloud Map's own messages. Others can quote the signed request, a header or a key."""
    from botocore import exceptions

    code, message = type(error).__name__, ""
    passing = isinstance(error, exceptions.ConnectionError | exceptions.HTTPClientError)
    if isinstance(error, exceptions.ClientError):
        code = error.response.get("Error", {}).get("Code", code)
        status = error.response.get("ResponseMetadata", {}).get("HTTPStatusCode", 0)
        passing = code in _THROTTLED or status == 429 or status >= 500
        known = {shape.name for shape in client.meta.service_model.error_shapes} if client else set()
        if code in known or code == "AccessDeniedException":
            message = error.response["Error"].get("Message", "")
    text = ": ".join(filter(None, (f"{action} failed", code, message or _HINTS.get(code))))
    return CloudMapError(text, code, passing=passing)
