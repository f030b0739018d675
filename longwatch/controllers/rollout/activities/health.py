"""The gates on the cluster's health: `require` and `block-on`. A gate that cannot be read is closed."""

import asyncio
import json
import ssl
from pathlib import Path

import aiohttp

from longwatch.controllers.rollout.rules.node.gates import BLOCKED_BY_QUERY, REQUIREMENT_NOT_MET, Reason
from longwatch.controllers.rollout.rules.spec.kinds import some_of
from longwatch.controllers.rollout.rules.spec.options import Options
from longwatch.controllers.rollout.rules.spec.requirements import Requirement
from longwatch.controllers.rollout.settings import RolloutSettings
from longwatch.kube import SECRET, Forbidden, Json, Kube, KubeError

# A pass waits for the answers, and may act on what it has read for only 30 s.
_SECONDS_TO_ANSWER = 5
_LARGEST_ANSWER = 2**20


async def closed_gates(kube: Kube, settings: RolloutSettings, options: Options) -> list[Reason]:
    checks = [_unmet(kube, requirement) for requirement in options.require]
    checks += [_blocking(settings, options.block_on)] if options.block_on else []
    return [reason for reason in await asyncio.gather(*checks) if reason]


async def _unmet(kube: Kube, requirement: Requirement) -> Reason | None:
    try:
        async with asyncio.timeout(_SECONDS_TO_ANSWER):
            failure = await _failure(kube, requirement)
    except TimeoutError:
        failure = f"the API server did not answer in {_SECONDS_TO_ANSWER} s"
    except Forbidden:
        where = f" in namespace {requirement.namespace}" if requirement.namespace else ""
        failure = f"it cannot be read without the right to get {requirement.resource}{where}"
    except KubeError as error:
        failure = f"it cannot be read: {error}"
    return Reason(REQUIREMENT_NOT_MET, f"{requirement}, but {failure}") if failure else None


async def _failure(kube: Kube, requirement: Requirement) -> str | None:
    kind = await kube.find_kind(requirement.resource)
    if kind == SECRET:
        return "a Secret is never read"
    if kind.namespaced != bool(requirement.namespace):
        return f"a {kind.name} {'needs a' if kind.namespaced else 'has no'} namespace"
    return requirement.failure(await kube.get(kind, requirement.name, requirement.namespace))


async def _blocking(settings: RolloutSettings, query: str) -> Reason | None:
    try:
        series = await _ask_prometheus(settings, query)
        why = f"it returns {some_of(sorted(map(_name_of_series, series)), 3)}" if series else ""
    except TimeoutError:
        why = f"Prometheus did not answer in {_SECONDS_TO_ANSWER} s"
    except (aiohttp.ClientError, OSError, ValueError) as error:
        why = f"it cannot be answered: {' '.join(str(error).split()):.300}"
    return Reason(BLOCKED_BY_QUERY, f"the block-on query to return nothing, but {why}") if why else None


async def _ask_prometheus(settings: RolloutSettings, query: str) -> list[Json]:
    """Raises ValueError for anything but a whole list of series."""
    if not settings.rollout_prometheus_url:
        raise ValueError("--rollout-prometheus-url is not set")
    headers, tls = await asyncio.to_thread(_credentials, settings)
    async with aiohttp.ClientSession(timeout=aiohttp.ClientTimeout(total=_SECONDS_TO_ANSWER)) as session:
        url = f"{settings.rollout_prometheus_url.rstrip('/')}/api/v1/query"
        async with session.post(
            url, data={"query": query}, headers=headers, ssl=tls, allow_redirects=False
        ) as answer:
            body = b""
            async for chunk in answer.content.iter_any():
                if len(body := body + chunk) > _LARGEST_ANSWER:
                    raise ValueError("it returns over 1 MiB")
    try:
        content = json.loads(body)
    except ValueError:
        content = None
    match answer.status, content:
        case 200, {"status": "success", "warnings": [warning, *_]}:
            raise ValueError(f"the answer may be partial: {warning}")
        case 200, {"status": "success", "data": {"resultType": "vector" | "matrix", "result": list(series)}}:
            return series
        case 200, {"status": "success"}:
            raise ValueError("it must return series, and not a number or text")
        case _, {"status": "error", "error": str(message)}:
            raise ValueError(message)
    raise ValueError(f"the server answered with HTTP {answer.status}, and no result")


def _credentials(settings: RolloutSettings) -> tuple[dict[str, str], ssl.SSLContext | bool]:
    """The files are read for each query, since they rotate."""
    token_file, ca_file = settings.rollout_prometheus_token_file, settings.rollout_prometheus_ca_file
    headers = {}
    if token_file:
        token = Path(token_file).read_text("utf-8-sig", errors="replace").strip()
        if not token or not token.isascii() or not token.isprintable():
            raise ValueError(f"{token_file} must hold one token")
        headers["Authorization"] = f"Bearer {token}"
    try:
        return headers, ssl.create_default_context(cafile=ca_file) if ca_file else True
    except OSError as error:
        raise ValueError(f"{ca_file} is no readable certificate: {error}") from None


def _name_of_series(series: Json) -> str:
    labels = dict(series.get("metric") or {})
    name = labels.pop("__name__", "")
    return f"{name}{{{','.join(f'{label}={json.dumps(value)}' for label, value in labels.items())}}}"[:200]
