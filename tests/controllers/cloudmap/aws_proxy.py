"""A loopback proxy that makes moto's Cloud Map behave more like AWS, and checks every call on the way.

moto neither pages its lists of namespaces and services nor throttles. Its operations finish at once, it adds
a second instance where AWS updates the first, and it deletes a service that is in use.
"""

import json
import re
import uuid
from collections import defaultdict
from dataclasses import dataclass
from functools import cache

import botocore.session
from aiohttp import ClientSession, TCPConnector, web

OWNER = "123456789012"
_LISTS = {
    "ListNamespaces": "Namespaces",
    "ListServices": "Services",
    "ListInstances": "Instances",
    "ListOperations": "Operations",
    "GetInstancesHealthStatus": "Status",
}
_TYPES = {"structure": dict, "map": dict, "list": list, "string": str, "integer": int, "long": int}


@cache
def _model():
    return botocore.session.get_session().get_service_model("servicediscovery")


def violations(action, request):
    """What AWS would refuse: anything against botocore's model, or over the documented attribute limits."""
    found = list(_against(_model().operation_model(action).input_shape, request, action))
    attributes = request.get("Attributes", {})
    if sum(not key.startswith("AWS_") for key in attributes) > 30:
        found.append("more than 30 custom attributes")
    if sum(len(key + value) for key, value in attributes.items()) > 5000:
        found.append("more than 5,000 characters of attributes")
    return found


def _against(shape, value, path):
    if not isinstance(value, _TYPES[shape.type_name]):
        yield f"{path} is no {shape.type_name}"
        return
    limits, size = shape.metadata, value if isinstance(value, int) else len(value)
    if not limits.get("min", size) <= size <= limits.get("max", size):
        yield f"{path} is out of range"
    if "pattern" in limits and not re.fullmatch(limits["pattern"], value):
        yield f"{path} does not match its pattern"
    if "enum" in limits and value not in limits["enum"]:
        yield f"{path} is not among {limits['enum']}"
    if shape.type_name == "structure":
        yield from (f"{path}.{name} is missing" for name in shape.required_members if name not in value)
        yield from (f"{path}.{name} is unknown" for name in value if name not in shape.members)
        for name in value.keys() & shape.members.keys():
            yield from _against(shape.members[name], value[name], f"{path}.{name}")
    elif shape.type_name == "list":
        for item in value:
            yield from _against(shape.member, item, f"{path}[]")
    elif shape.type_name == "map":
        for key, item in value.items():
            yield from _against(shape.key, key, f"{path} key {key!r}")
            yield from _against(shape.value, item, f"{path}[{key!r}]")


class Refusal(Exception):
    def __init__(self, code, message="", status=400):
        self.body, self.status = {"__type": code, "Message": message}, status


def _by_id(action, request):
    """A request about a shared namespace, with the ids that moto wants. Bare ids find nothing, as in AWS."""
    if action == "GetOperation" and request.get("OwnerAccount") != OWNER:
        raise Refusal("OperationNotFound")
    if action == "ListServices" and not request["Filters"][0]["Values"][0].startswith("arn:"):
        raise Refusal("InvalidInput", "no such namespace in this account")
    named = {key: request[key] for key in ("Id", "ServiceId", "NamespaceId") if key in request}
    if not all(value.startswith("arn:") for value in named.values()):
        raise Refusal("NamespaceNotFound" if "NamespaceId" in named else "ServiceNotFound")
    return request | {key: value.rpartition("/")[2] for key, value in named.items()}


def _with_owner(value):
    if isinstance(value, list):
        return [_with_owner(item) for item in value]
    if not isinstance(value, dict):
        return value
    owner = {"ResourceOwner": OWNER} if "Arn" in value else {}
    return {key: _with_owner(item) for key, item in value.items()} | owner


@dataclass
class _Operation:
    action: str
    request: dict
    status: str = "PENDING"


class CloudMapProxy:
    """Set `holding` to keep operations pending until `finish`, and `page_size` to cut lists short.

    `refuse[action]` is a function of the request and its headers that may return a `Refusal`.
    `before[action]` is awaited ahead of each such call.
    Set `shared` to make every namespace one that another account shares, which only ARNs can name.
    """

    def __init__(self, moto_url):
        self.moto_url = moto_url
        self.calls, self.violations, self.refuse = [], [], {}
        self.operations, self.before = {}, {}
        self.holding, self.page_size, self.shared = False, 100, False
        self._names = defaultdict(set)

    async def __aenter__(self):
        # One call at a time: a list in moto fails if another of its threads writes meanwhile.
        self._session = ClientSession(connector=TCPConnector(limit=1))
        app = web.Application()
        app.router.add_post("/", self._handle)
        self._runner = web.AppRunner(app, access_log=None, shutdown_timeout=0.1)
        await self._runner.setup()
        await web.TCPSite(self._runner, "127.0.0.1", 0).start()
        self.url = f"http://127.0.0.1:{self._runner.addresses[0][1]}"
        return self

    async def __aexit__(self, *exception):
        await self._runner.cleanup()
        await self._session.close()

    def sent(self, action):
        return [request for name, request in self.calls if name == action]

    def pending(self):
        return [operation for operation in self.operations.values() if operation.status == "PENDING"]

    async def finish(self, status="SUCCESS", *, show=True):
        for operation in self.pending():
            if status == "SUCCESS" and show:
                await self.carry_out(operation.action, operation.request)
            operation.status = status

    async def moto(self, action, **request):
        """Call moto itself, which finds the service and the region in the credential's scope."""
        headers = {
            "X-Amz-Target": f"Route53AutoNaming_v20170314.{action}",
            "Content-Type": "application/x-amz-json-1.1",
            "Authorization": "AWS4-HMAC-SHA256 Credential=local/0/us-east-1/servicediscovery/aws4_request",
        }
        async with self._session.post(self.moto_url, data=json.dumps(request), headers=headers) as response:
            body = json.loads(await response.text() or "{}")
        if not response.ok:
            raise Refusal(body["__type"], body.get("Message", ""), response.status)
        return body

    async def carry_out(self, action, request):
        target = {name: request[name] for name in ("ServiceId", "InstanceId")}
        if await self._exists(**target):
            await self.moto("DeregisterInstance", **target)
        if action == "RegisterInstance":
            await self.moto(action, **request)

    async def _exists(self, **target):
        try:
            return await self.moto("GetInstance", **target)
        except Refusal as refusal:
            if refusal.body["__type"] != "InstanceNotFound":
                raise
            return None

    async def _handle(self, incoming):
        action, request = incoming.headers["X-Amz-Target"].rpartition(".")[2], await incoming.json()
        self.calls.append((action, request))
        self.violations += violations(action, request)
        if action in self.before:
            await self.before[action]()
        try:
            if action in self.refuse and (refusal := self.refuse[action](request, incoming.headers)):
                raise refusal
            if self.shared:
                return web.json_response(_with_owner(await self._answer(action, _by_id(action, request))))
            return web.json_response(await self._answer(action, request))
        except Refusal as refusal:
            return web.json_response(refusal.body, status=refusal.status)

    async def _answer(self, action, request):
        if action in _LISTS:
            return await self._page(action, request)
        if action in ("RegisterInstance", "DeregisterInstance"):
            return await self._begin(action, request)
        if action == "GetOperation":
            status = self.operations[request["OperationId"]].status
            cause = {"ErrorCode": "INTERNAL_FAILURE", "ErrorMessage": "Route 53 is busy"}
            return {"Operation": {"Status": status, **(cause if status == "FAIL" else {})}}
        if action == "DeleteService":
            if (await self.moto("ListInstances", ServiceId=request["Id"]))["Instances"]:
                raise Refusal("ResourceInUse", "the service has instances")
            found = (await self.moto("GetService", **request))["Service"]
            self._names[found["NamespaceId"]].discard(found["Name"])
        if action == "CreateService":
            if request["Name"] in self._names[request["NamespaceId"]]:
                raise Refusal("ServiceAlreadyExists")
            self._names[request["NamespaceId"]].add(request["Name"])
        return await self.moto(action, **request)

    async def _begin(self, action, request):
        target = {name: request[name] for name in ("ServiceId", "InstanceId")}
        if any(target.items() <= operation.request.items() for operation in self.pending()):
            raise Refusal("DuplicateRequest", "an operation on this instance is in progress")
        if not await self._exists(**target) and action == "DeregisterInstance":
            raise Refusal("InstanceNotFound")
        if not self.holding:
            await self.carry_out(action, request)
        id = uuid.uuid4().hex
        self.operations[id] = _Operation(action, request, "PENDING" if self.holding else "SUCCESS")
        return {"OperationId": id}

    async def _page(self, action, request):
        field, start = _LISTS[action], int(request.get("NextToken", 0))
        if action == "ListOperations":
            wanted = {each["Name"]: each["Values"] for each in request["Filters"]}
            everything = [
                {"Id": id, "Status": operation.status}
                for id, operation in self.operations.items()
                if operation.status in wanted["STATUS"]
                and operation.request["ServiceId"] in wanted["SERVICE_ID"]
            ]
        else:
            unpaged = {
                name: value for name, value in request.items() if name not in ("NextToken", "MaxResults")
            }
            everything = (await self.moto(action, **unpaged))[field]
        end, is_map = start + self.page_size, isinstance(everything, dict)
        page = dict(list(everything.items())[start:end]) if is_map else everything[start:end]
        return {field: page, **({"NextToken": str(end)} if end < len(everything) else {})}
