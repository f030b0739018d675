import asyncio
import json

import pytest
from temporalio.worker import Worker

from longwatch.controllers.cordon import cordon
from longwatch.process.connections import connect_temporal, until_up
from longwatch.process.endpoints import BindAddress
from longwatch.process.errors import Misconfigured, NotUp
from longwatch.service import Service, ServiceOptions
from tests.deploy.gateway import Authority, Gateway
from tests.deploy.helpers import readiness

pytestmark = pytest.mark.usefixtures("stack_environment")

KEY, OTHER_KEY = "societiessit0012", "coatiscoatis2100"


@pytest.fixture
def authority(tmp_path):
    return Authority(tmp_path, "authority")


@pytest.fixture
def connect(monkeypatch, authority):
    async def connect_with(gateway, **variables):
        defaults = {"ADDRESS": gateway.address, "TLS_SERVER_CA_CERT_PATH": authority.file}
        for name, value in (defaults | variables).items():
            if value is not None:
                monkeypatch.setenv(f"TEMPORAL_{name}", str(value))
        return await connect_temporal()

    return connect_with


@pytest.mark.parametrize("key", [KEY, KEY + "\n"], ids=["as it is", "read from a file"])
async def test_the_api_key_is_sent_over_tls(stack, authority, connect, key):
    async with Gateway(stack.temporal_address, authority, api_key=KEY) as gateway:
        client = await connect(gateway, API_KEY=key)
        assert (await client.count_workflows("WorkflowId = 'none'")).count == 0


async def test_a_refused_api_key_ends_the_process_in_one_line_without_the_key(stack, authority, processes):
    async with Gateway(stack.temporal_address, authority, api_key=KEY) as gateway:
        env = {
            "TEMPORAL_ADDRESS": gateway.address,
            "TEMPORAL_API_KEY": OTHER_KEY,
            "TEMPORAL_TLS_SERVER_CA_CERT_PATH": str(authority.file),
        }
        result = await processes.run("worker", "--controllers", "cordon", "--log-level", "debug", env=env)
    assert result.returncode == 1
    *debug, line = result.stderr.splitlines()
    assert {json.loads(each)["level"] for each in debug} <= {"debug"}
    assert "refused the credentials; check TEMPORAL_API_KEY" in line
    assert OTHER_KEY not in result.stderr + result.stdout


async def test_a_key_revoked_later_shows_in_readiness_and_explains_the_workers_end(
    stack, authority, connect, ports, monkeypatch
):
    # The SDK's worker would take a minute to give up.
    given_up = asyncio.get_running_loop().create_future()

    async def run(_):
        await given_up

    monkeypatch.setattr(Worker, "run", run)
    address = BindAddress("127.0.0.1", ports["probes"])
    async with Gateway(stack.temporal_address, authority, api_key=KEY) as gateway:
        await connect(gateway, API_KEY=KEY)
        running = asyncio.create_task(
            Service(
                ServiceOptions([cordon], watcher=False, instance="revoked", health_probe_address=address)
            ).run()
        )
        await readiness(address.port, 200)
        gateway.replace_key(OTHER_KEY)
        await readiness(address.port, 503, "refused the credentials")
        given_up.set_exception(RuntimeError("Activity worker failed"))
        with pytest.raises(Misconfigured, match="refused the credentials"):
            await running


@pytest.mark.parametrize("key", [f"{KEY}\n{KEY}", f"{KEY}\x7f"])
async def test_a_key_that_no_header_can_hold_is_refused_without_being_shown(stack, authority, connect, key):
    async with Gateway(stack.temporal_address, authority, api_key=KEY) as gateway:
        with pytest.raises(Misconfigured, match="TEMPORAL_API_KEY") as refusal:
            await connect(gateway, API_KEY=key)
    assert KEY not in str(refusal.value)


async def test_a_key_for_a_server_without_tls_names_tls_and_can_be_sent_in_the_clear(stack, monkeypatch):
    monkeypatch.setenv("TEMPORAL_API_KEY", KEY)
    with pytest.raises((Misconfigured, NotUp), match="TEMPORAL_TLS"):
        await connect_temporal()
    monkeypatch.setenv("TEMPORAL_TLS", "false")
    assert (await connect_temporal()).service_client.config.target_host == stack.temporal_address


async def test_certificates_can_be_given_as_text(stack, authority, connect):
    certificate, key = authority.issue("client")
    texts = {"TLS_CLIENT_CERT_DATA": certificate.read_text(), "TLS_CLIENT_KEY_DATA": key.read_text()}
    async with Gateway(stack.temporal_address, authority, mutual=True) as gateway:
        client = await connect(gateway, **texts)
        assert (await client.count_workflows("WorkflowId = 'none'")).count == 0


async def test_a_server_that_hangs_up_is_waited_for_with_a_hint_at_tls(stack, connect):
    async with Gateway(stack.temporal_address) as gateway:
        gateway.cut()
        with pytest.raises(NotUp, match=r"it hung up.*TEMPORAL_TLS"):
            await connect(gateway, TLS_SERVER_CA_CERT_PATH=None)


@pytest.mark.parametrize(
    "mistake",
    ["no certificate", "a stranger's", "half a pair", "no key in the file", "unknown server", "name"],
)
async def test_a_tls_mistake_is_not_waited_out(stack, authority, connect, tmp_path, mistake):
    certificate, key = authority.issue("client")
    pair = {"TLS_CLIENT_CERT_PATH": certificate, "TLS_CLIENT_KEY_PATH": key}
    stranger = Authority(tmp_path, "stranger")
    variables = {
        "no certificate": {},
        "a stranger's": dict(zip(pair, stranger.issue("other"), strict=True)),
        "half a pair": pair | {"TLS_CLIENT_KEY_PATH": None},
        "no key in the file": pair | {"TLS_CLIENT_KEY_PATH": certificate},
        "unknown server": pair | {"TLS_SERVER_CA_CERT_PATH": stranger.file},
        "name": pair | {"TLS_SERVER_NAME": "another.test"},
    }[mistake]
    async with Gateway(stack.temporal_address, authority, mutual=True) as gateway:
        # TLS 1.3 refuses a client after the handshake, so one attempt may see only the hang-up.
        with pytest.raises(Misconfigured, match="TEMPORAL_") as refusal:
            await asyncio.wait_for(until_up(lambda: connect(gateway, **variables), print), 60)
    assert "\n" not in str(refusal.value)
    assert key.read_text().splitlines()[1] not in str(refusal.value)
