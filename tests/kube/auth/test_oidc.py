"""The `oidc` auth-provider, against an issuer on loopback whose id-tokens the API server accepts."""

import asyncio
import base64
import json
import logging
import ssl
import time
import traceback
import uuid
from contextlib import AsyncExitStack
from urllib.parse import unquote_plus

import pytest
import yaml
from aiohttp import web
from structlog.testing import capture_logs

from longwatch.kube import CONFIG_MAP, ConfigError, Kube, Unauthorized
from longwatch.kube.auth import credentials
from longwatch.process import children
from tests.kube.objects import config
from tests.support.certificates import self_signed

SECRET = "hunter2 +:&%"
DISCOVERY = "/realm/.well-known/openid-configuration"


def jwt(expires):
    claims = base64.urlsafe_b64encode(json.dumps({"exp": expires, "sub": "???>>>"}).encode())
    return f"hunter2.{claims.decode().rstrip('=')}.signature"


class Issuer:
    """Accepts each refresh token once. It also listens without TLS, to catch what is sent in the clear."""

    def __init__(self, id_token):
        self.certificate, self.key = self_signed("issuer")
        self.id_token, self.refresh_token = id_token, f"hunter2-{uuid.uuid4()}"
        self.secret_in_body, self.rotates = False, True
        self.requests, self.answers, self.renewals = [], {}, 0

    async def handle(self, request):
        self.requests.append((request.scheme, request.path))
        if request.path in self.answers:
            return self.answers[request.path]()
        if request.path == DISCOVERY:
            return web.json_response({"token_endpoint": f"{self.url}/token?tenant=a"})
        form = await request.post()
        basic = base64.b64decode(request.headers.get("Authorization", "").removeprefix("Basic ")).decode()
        client = [form.get("client_id"), form.get("client_secret")]
        if not self.secret_in_body:
            client = list(map(unquote_plus, basic.split(":")))
        if client != ["longwatch", SECRET] or request.query["tenant"] != "a":
            return web.json_response({"error": "invalid_client"}, status=401)
        if (form["grant_type"], form["refresh_token"]) != ("refresh_token", self.refresh_token):
            return web.json_response({"error": "invalid_grant", "error_description": str(form)}, status=400)
        self.renewals += 1
        answer = {"access_token": "unused", "id_token": self.id_token}
        if self.rotates:
            self.refresh_token = answer["refresh_token"] = f"hunter2-{uuid.uuid4()}"
        return web.json_response(answer)


@pytest.fixture(scope="module")
def accepted_token(stack):
    """A service account's token is a JWT, as an id-token is."""
    account = stack.kubeconfig_for([{"apiGroups": [""], "resources": ["configmaps"], "verbs": ["get"]}])
    return yaml.safe_load(account.read_text())["users"][0]["user"]["token"]


@pytest.fixture
async def issuer(accepted_token, tmp_path):
    issuer = Issuer(accepted_token)
    (tmp_path / "issuer.crt").write_bytes(issuer.certificate)
    (tmp_path / "issuer.key").write_bytes(issuer.key)
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain(tmp_path / "issuer.crt", tmp_path / "issuer.key")
    runner = web.ServerRunner(web.Server(issuer.handle, access_log=None))
    await runner.setup()
    for context in (tls, None):
        await web.TCPSite(runner, "127.0.0.1", 0, ssl_context=context).start()
    (_, secure), (_, plain) = runner.addresses
    issuer.url, issuer.plain_url = f"https://127.0.0.1:{secure}", f"http://127.0.0.1:{plain}"
    yield issuer
    await runner.cleanup()


@pytest.fixture
def log_in(stack, issuer, tmp_path):
    """Writes a kubeconfig whose id-token has expired, with settings (`_` for `-`) changed."""

    def log_in(**changes):
        settings = {
            "idp-issuer-url": f"{issuer.url}/realm/",
            "idp-certificate-authority-data": base64.b64encode(issuer.certificate).decode(),
            "client-id": "longwatch",
            "client-secret": SECRET,
            "id-token": jwt(1),
            "refresh-token": issuer.refresh_token,
        } | {key.replace("_", "-"): value for key, value in changes.items()}
        provider = {"name": "oidc", "config": {key: value for key, value in settings.items() if value}}
        cluster = {"server": stack.server, "certificate-authority": str(stack.ca_file)}
        path = tmp_path / "kubeconfig"
        path.write_text(
            yaml.safe_dump(config(cluster | {"disable-compression": True}, {"auth-provider": provider}))
        )
        return path

    return log_in


@pytest.fixture
async def connect():
    async with AsyncExitStack() as clients:

        async def connect(path):
            return await clients.enter_async_context(await Kube.connect(path))

        yield connect


@pytest.fixture
def refusal(connect, caplog):
    """The error of a first request, once it and the log have been searched for credentials."""

    async def refusal(path):
        caplog.set_level(logging.DEBUG)
        before = path.read_bytes()
        with capture_logs() as logs, pytest.raises(ConfigError) as caught:
            await read(await connect(path))
        assert "hunter2" not in f"{traceback.format_exception(caught.value)}{logs}{caplog.text}"
        assert path.read_bytes() == before
        return str(caught.value)

    return refusal


def read(kube):
    return kube.get(CONFIG_MAP, "absent", "default")


def settings_in(document):
    return document["users"][0]["user"]["auth-provider"]["config"]


async def test_an_id_token_is_sent_until_it_expires(issuer, log_in, connect):
    assert await read(await connect(log_in(id_token=issuer.id_token))) is None
    with pytest.raises(Unauthorized):
        await read(await connect(log_in(id_token=jwt(time.time() + 3600))))
    assert issuer.requests == []
    assert await read(await connect(log_in(id_token=jwt(time.time() + 5)))) is None
    assert issuer.renewals == 1


@pytest.mark.parametrize("trust", ["data", "file", "data before file", "system"])
async def test_a_trusted_issuer_renews_the_token(issuer, log_in, connect, tmp_path, monkeypatch, trust):
    changes = {
        "data": {},
        "file": {"idp_certificate_authority_data": "", "idp_certificate_authority": "../issuer.crt"},
        "data before file": {"idp_certificate_authority": "absent.crt"},
        "system": {"idp_certificate_authority_data": ""},
    }
    if trust == "system":
        monkeypatch.setenv("SSL_CERT_FILE", str(tmp_path / "issuer.crt"))
    # Unlike a kubeconfig's other paths, this one starts at the working folder, for kubectl too.
    (tmp_path / "work").mkdir()
    monkeypatch.chdir(tmp_path / "work")
    assert await read(await connect(log_in(**changes[trust]))) is None
    assert issuer.requests == [("https", DISCOVERY), ("https", "/token")]


@pytest.mark.parametrize("authority", [b"", self_signed("other")[0]], ids=["system", "another"])
@pytest.mark.promise(name="credentials")
async def test_an_issuer_that_is_not_trusted_is_sent_nothing(issuer, log_in, refusal, authority):
    error = await refusal(log_in(idp_certificate_authority_data=base64.b64encode(authority).decode()))
    assert "certificate that is refused (self-signed certificate)" in error
    assert "idp-certificate-authority" in error
    assert issuer.requests == []


async def test_a_trusted_certificate_for_another_name_is_refused(issuer, log_in, refusal):
    error = await refusal(log_in(idp_issuer_url=issuer.url.replace("127.0.0.1", "localhost")))
    assert "Hostname mismatch" in error
    assert issuer.requests == []


@pytest.mark.promise(name="credentials")
async def test_nothing_is_sent_over_plain_http(issuer, log_in, refusal):
    assert "idp-issuer-url is not an https URL" in await refusal(log_in(idp_issuer_url=issuer.plain_url))
    issuer.answers[DISCOVERY] = lambda: web.json_response({"token_endpoint": f"{issuer.plain_url}/token"})
    assert "token_endpoint is not an https URL" in await refusal(log_in())
    assert issuer.requests == [("https", DISCOVERY)]


@pytest.mark.parametrize("path", [DISCOVERY, "/token"])
@pytest.mark.parametrize("to", ["url", "plain_url"])
@pytest.mark.promise(name="credentials")
async def test_a_redirect_is_not_followed(issuer, log_in, refusal, path, to):
    issuer.answers[path] = lambda: web.Response(status=307, headers={"Location": f"{getattr(issuer, to)}/on"})
    assert "HTTP 307, and redirects are not followed" in await refusal(log_in())
    assert issuer.requests[-1] == ("https", path)


@pytest.mark.parametrize(
    ("status", "body", "says"),
    [
        (400, '{"error": "hunter2"}', "HTTP 400; log in again"),
        (400, '{"error": ["hunter2"]}', "HTTP 400; log in again"),
        (503, "<html>hunter2", "HTTP 503"),
        (200, "hunter2", "sent no id_token"),
        (200, '["hunter2"]', "sent no id_token"),
        (200, '{"access_token": "hunter2"}', "sent no id_token"),
        (200, '{"id_token": "hunter2"}', "sent no id_token"),
    ],
)
async def test_an_issuers_answer_is_never_quoted(issuer, log_in, refusal, status, body, says):
    issuer.answers["/token"] = lambda: web.Response(status=status, text=body)
    assert says in await refusal(log_in())


@pytest.mark.parametrize(
    ("changes", "says"),
    [
        ({"refresh_token": "hunter2-revoked"}, "HTTP 400 (invalid_grant); log in again"),
        ({"client_secret": "hunter2-wrong"}, "HTTP 401 (invalid_client)"),
        ({"refresh_token": ""}, "it has no refresh-token"),
        ({"client_id": ""}, "it has no client-id"),
        ({"client_secret": ["hunter2"]}, "must be a map of texts"),
        ({"idp_issuer_url": "https://a:hunter2@[/"}, "idp-issuer-url is not an https URL"),
        ({"idp_certificate_authority_data": "hunter2!"}, "idp-certificate-authority-data of"),
    ],
)
async def test_a_wrong_setting_is_named(log_in, refusal, changes, says):
    assert says in await refusal(log_in(**changes))


async def test_an_issuer_may_want_the_secret_in_the_body_and_keep_the_refresh_token(issuer, log_in, connect):
    issuer.secret_in_body, issuer.rotates = True, False
    path = log_in(id_token="")
    assert await read(await connect(path)) is None
    stored = settings_in(yaml.safe_load(path.read_text()))
    assert (stored["id-token"], stored["refresh-token"]) == (issuer.id_token, issuer.refresh_token)


@pytest.mark.parametrize("dump", [yaml.safe_dump, json.dumps])
async def test_rotated_tokens_are_saved_in_the_file_that_has_the_user_and_kubectl_can_go_on(
    stack, issuer, log_in, connect, tmp_path, monkeypatch, dump
):
    document = yaml.safe_load(log_in().read_text())
    first, second, target = (tmp_path / name for name in ("first", "second", "target"))
    first.write_text(dump(document | {"users": []}))
    document["users"].append({"name": "no", "user": {"token": "007"}})
    target.write_text(dump(document))
    target.chmod(0o640)
    second.symlink_to(target)
    monkeypatch.setenv("KUBECONFIG", f"{first}:{second}")
    accepted, issuer.id_token = issuer.id_token, jwt(2)
    with pytest.raises(Unauthorized):
        await read(await connect(None))

    settings_in(document).update({"id-token": jwt(2), "refresh-token": issuer.refresh_token})
    assert (json.loads if dump is json.dumps else yaml.safe_load)(target.read_text()) == document
    assert (second.is_symlink(), target.stat().st_mode & 0o777) == (True, 0o640)
    assert "hunter2" not in first.read_text()

    issuer.id_token = accepted
    command = [stack.binary("kubectl"), "get", "--raw", "/version"]
    env = stack.env() | {"KUBECONFIG": f"{first}:{second}"}
    result = await asyncio.to_thread(children.run, command, env=env, timeout=60)
    assert result.returncode == 0, result.stderr


async def test_clients_of_one_kubeconfig_share_one_renewal(issuer, log_in, connect):
    path = log_in()
    clients = [await connect(path) for _ in range(4)]
    assert await asyncio.gather(*map(read, clients)) == [None] * 4
    assert issuer.renewals == 1


async def test_a_new_login_takes_no_restart_but_one_for_another_client_is_left_alone(
    issuer, log_in, connect, monkeypatch
):
    monkeypatch.setattr(credentials, "_PAUSE", 0)
    kube = await connect(log_in(refresh_token="revoked"))
    log_in(client_id="another", id_token=issuer.id_token)
    with pytest.raises(ConfigError, match="invalid_grant"):
        await read(kube)
    log_in()
    assert await read(kube) is None


async def test_tokens_that_cannot_be_saved_are_kept_for_the_process_with_a_warning(
    issuer, log_in, connect, tmp_path
):
    path = log_in()
    before = path.read_bytes()
    # kubectl makes this file while it writes.
    (tmp_path / "kubeconfig.lock").touch()
    accepted, issuer.id_token = issuer.id_token, jwt(2)
    with capture_logs() as logs:
        with pytest.raises(Unauthorized):
            await read(await connect(path))
        issuer.id_token = accepted
        assert await read(await connect(path)) is None
    assert {log["event"] for log in logs} == {"could not save the renewed oidc tokens"}
    assert "hunter2" not in str(logs)
    assert (path.read_bytes(), (tmp_path / "kubeconfig.lock").exists()) == (before, True)
