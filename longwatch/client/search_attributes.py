"""Registers and checks the search attributes. A workflow that sets an unknown one gets stuck."""

import shlex

from temporalio.api.enums.v1 import IndexedValueType
from temporalio.api.operatorservice.v1 import AddSearchAttributesRequest, ListSearchAttributesRequest
from temporalio.client import Client
from temporalio.service import RPCError, RPCStatusCode

from longwatch.client.signals import RPC_TIMEOUT
from longwatch.core.text import explain, one_line
from longwatch.process.errors import Misconfigured, NotUp
from longwatch.workflows.search_attributes import NAMES

_REFUSALS = (RPCStatusCode.PERMISSION_DENIED, RPCStatusCode.UNAUTHENTICATED, RPCStatusCode.UNIMPLEMENTED)
_KEYWORD = IndexedValueType.INDEXED_VALUE_TYPE_KEYWORD


async def check_search_attributes(client: Client) -> None:
    """Raises Misconfigured if one is missing or is not a Keyword, and NotUp if Temporal does not answer."""
    try:
        await _check_types(client)
        await _check_query(client)
    except RPCError as error:
        kind = Misconfigured if error.status in (*_REFUSALS, RPCStatusCode.NOT_FOUND) else NotUp
        raise kind(f"cannot check Temporal's search attributes: {explain(error)}") from None


async def register_search_attributes(client: Client) -> None:
    """Add those that are missing. Raises NotUp until they can be used, and Misconfigured if refused."""
    operator, namespace = client.operator_service, client.namespace
    try:
        listed = await operator.list_search_attributes(
            ListSearchAttributesRequest(namespace=namespace), timeout=RPC_TIMEOUT
        )
        if missing := {name: _KEYWORD for name in NAMES if name not in listed.custom_attributes}:
            request = AddSearchAttributesRequest(namespace=namespace, search_attributes=missing)
            await operator.add_search_attributes(request, timeout=RPC_TIMEOUT)
        await _check_types(client)
        try:
            await _check_query(client)
        except Misconfigured:
            # The server caches namespaces for a few seconds.
            raise NotUp("Temporal has not yet loaded the new search attributes") from None
    except RPCError as error:
        kind = Misconfigured if error.status in (*_REFUSALS, RPCStatusCode.INVALID_ARGUMENT) else NotUp
        raise kind(f"cannot register Temporal's search attributes: {explain(error)}") from None


async def _check_types(client: Client) -> None:
    request = ListSearchAttributesRequest(namespace=client.namespace)
    try:
        listed = await client.operator_service.list_search_attributes(request, timeout=RPC_TIMEOUT)
    except RPCError as error:
        # A worker may be denied the operator API.
        if error.status in _REFUSALS:
            return
        raise
    for name in NAMES:
        if listed.custom_attributes.get(name) not in (None, _KEYWORD):
            raise Misconfigured(
                f"the search attribute {name} is not of type Keyword; remove it, and then {_fix(client)}"
            )


async def _check_query(client: Client) -> None:
    """Any worker may ask this. It finds a missing attribute and one of type Text, but not every other."""
    query = " AND ".join(f"{name} STARTS_WITH 'x'" for name in NAMES)
    try:
        await client.list_workflows(query, page_size=1, rpc_timeout=RPC_TIMEOUT).fetch_next_page()
    except RPCError as error:
        if error.status != RPCStatusCode.INVALID_ARGUMENT:
            raise
        raise Misconfigured(
            f"the search attributes are not registered ({one_line(error.message, 200)}); {_fix(client)}"
        ) from None


def _fix(client: Client) -> str:
    flags = " ".join(f"--name {name} --type Keyword" for name in NAMES)
    return (
        f"run `temporal operator search-attribute create --namespace {shlex.quote(client.namespace)} "
        f"{flags}`, or on Temporal Cloud add both to the namespace in its UI"
    )
