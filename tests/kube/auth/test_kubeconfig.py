import base64
import json
import os
import re
import shutil
import subprocess

import pytest
import yaml

from longwatch.kube import ConfigError, Kube
from longwatch.kube.auth import kubeconfig as loader
from tests.kube.objects import config

SECRET = "s3cret-t0ken"
ELSEWHERE = {"server": "https://127.0.0.1:1"}


@pytest.fixture(autouse=True)
def _nothing_of_the_users(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.delenv("KUBECONFIG", raising=False)
    monkeypatch.setattr(loader, "SERVICE_ACCOUNT", tmp_path / "account")


def kubectl_server(stack, path, *flags):
    env = stack.env() | {"KUBECONFIG": path}
    command = [stack.binary("kubectl"), "config", "view", "--minify", "-o", "jsonpath={..server}", *flags]
    return subprocess.check_output(command, env=env, text=True)


def kubectl_cluster_uid(stack, path):
    command = [stack.binary("kubectl"), "get", "namespace", "kube-system", "-o", "jsonpath={.metadata.uid}"]
    return subprocess.check_output(command, env=stack.env() | {"KUBECONFIG": path}, text=True)


def write_all(folder, *documents):
    paths = [folder / str(n) / "config" for n in range(len(documents))]
    for path, document in zip(paths, documents, strict=True):
        path.parent.mkdir()
        if document is not None:
            path.write_bytes(document if isinstance(document, bytes) else yaml.safe_dump(document).encode())
    return os.pathsep.join(map(str, paths))


def only(document, *keys):
    return {key: document[key] for key in keys}


FORMS = {
    "crlf": lambda good: [yaml.safe_dump(good).replace("\n", "\r\n").encode()],
    "byte-order mark": lambda good: [yaml.safe_dump(good).encode("utf-8-sig")],
    "utf-16 from PowerShell": lambda good: [yaml.safe_dump(good).encode("utf-16")],
    "json with tabs": lambda good: [json.dumps(good, indent="\t").encode()],
    "tabs at line ends": lambda good: [re.sub(r"(\w)\n", "\\1\t\n", yaml.safe_dump(good)).encode()],
    "tabs after colons": lambda good: [yaml.safe_dump(good).replace(": ", ":\t").encode()],
    "tabs before comments": lambda good: [yaml.safe_dump(good).replace("\n", "\t# note\n").encode()],
    "a second document": lambda good: [yaml.safe_dump_all([good, config(ELSEWHERE)]).encode()],
    "a name like a date": lambda good: [yaml.safe_dump(good).replace(": test\n", ": 2024-01-01\n").encode()],
    "first current-context wins": lambda good: [good, config(ELSEWHERE, name="other")],
    "first entry wins whole": lambda good: [
        good,
        config(ELSEWHERE | {"tls-server-name": "x"}, {"token": "x"}),
    ],
    "missing and empty files": lambda good: [None, b"", {"current-context": "", "clusters": None}, good],
    "spread over files": lambda good: [
        only(good, "users"),
        only(good, "contexts", "current-context"),
        only(good, "clusters"),
    ],
}


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.promise(name="credentials")
async def test_it_picks_the_cluster_that_kubectl_picks(stack, kube, tmp_path, monkeypatch, form):
    good = config({"server": stack.server, "certificate-authority": "ca.crt"}, {"tokenFile": "../token"})
    documents = FORMS[form](good)
    path = write_all(tmp_path, *documents)
    (tmp_path / "token").write_text(stack.token + "\r\n")
    # Only beside the file that names it, since that is what the path is relative to.
    home = next((n for n, doc in enumerate(documents) if isinstance(doc, dict) and doc.get("clusters")), 0)
    shutil.copy(stack.ca_file, tmp_path / str(home) / "ca.crt")
    monkeypatch.setenv("KUBECONFIG", path)
    async with await Kube.connect() as ours:
        assert ours.server == kubectl_server(stack, path)
        assert await ours.cluster_uid() == await kube.cluster_uid()


@pytest.mark.parametrize("unnamed", ["context", "all", "all, and no context"])
async def test_entries_need_no_name(stack, tmp_path, unnamed):
    document = config(
        {"server": stack.server, "certificate-authority": str(stack.ca_file)}, {"token": stack.token}
    )
    del document["current-context"], document["contexts"][0]["name"]
    if unnamed != "context":
        del document["clusters"][0]["name"], document["users"][0]["name"]
        document["contexts"] = [{"context": {}}] if unnamed == "all" else []
    path = write_all(tmp_path, document)
    async with await Kube.connect(path) as ours:
        assert await ours.cluster_uid() == kubectl_cluster_uid(stack, path)


async def test_arguments_come_before_the_variable_and_that_before_the_home_folder(
    stack, tmp_path, monkeypatch
):
    async def port(*args, **options):
        async with await Kube.connect(*args, **options) as kube:
            return kube.server.rpartition(":")[2]

    def at(port):
        return config({"server": f"https://127.0.0.1:{port}/"}, name=f"at-{port}")

    (tmp_path / ".kube").mkdir()
    (tmp_path / ".kube" / "config").write_text(json.dumps(at(1)))
    assert await port() == "1"
    monkeypatch.setenv("KUBECONFIG", path := write_all(tmp_path, at(2), at(3)))
    assert [await port(), await port(context="at-3"), await port("~/.kube/config")] == ["2", "3", "1"]
    assert kubectl_server(stack, path, "--context=at-3") == "https://127.0.0.1:3/"


async def test_a_pod_uses_its_service_account_unless_it_is_given_a_kubeconfig(
    stack, kube, tmp_path, monkeypatch
):
    (tmp_path / "account").mkdir()
    (tmp_path / "account" / "token").write_text(stack.token)
    shutil.copy(stack.ca_file, tmp_path / "account" / "ca.crt")
    monkeypatch.setenv("KUBERNETES_SERVICE_HOST", "127.0.0.1")
    monkeypatch.setenv("KUBERNETES_SERVICE_PORT", stack.server.rpartition(":")[2])
    async with await Kube.connect() as inside:
        assert await inside.cluster_uid() == await kube.cluster_uid()
    for options in ({"kubeconfig": tmp_path / "typo"}, {"context": "typo"}):
        with pytest.raises(ConfigError):
            await Kube.connect(**options)
    monkeypatch.setenv("KUBECONFIG", write_all(tmp_path, config(ELSEWHERE)))
    async with await Kube.connect() as outside:
        assert outside.server == ELSEWHERE["server"]


PLAIN = config(ELSEWHERE, {"token": SECRET})
FAULTS = {
    "no kubeconfig at .*: set KUBECONFIG": None,
    "sets no current-context: pass --context with one of test": PLAIN | {"current-context": ""},
    "has no context 'prod': pass --context with one of test": PLAIN | {"current-context": "prod"},
    "names cluster 'test', which is not defined": PLAIN | {"clusters": []},
    "names user 'test', who is not defined": PLAIN | {"users": []},
    "defines cluster 'test' twice": PLAIN | {"clusters": PLAIN["clusters"] * 2},
    "`users` must be a list": PLAIN | {"users": {"token": SECRET}},
    "`token` of user 'test' must be text": config(ELSEWHERE, {"token": [SECRET]}),
    "not valid YAML or JSON: check line 2": f"users:\n\ttoken: {SECRET}: [".encode(),
    "not valid YAML or JSON": b"users: " + b"[" * 5000,
    "check its encoding": b"users: \xe9\n",
    "is not a kubeconfig": {"kind": "Secret"},
    "server of .* is missing or not a URL": config({}),
    "uses socks4, which is not supported": config(
        ELSEWHERE | {"proxy-url": f"socks4://a:{SECRET}@127.0.0.1:1"}
    ),
    "cannot read .*ca.crt, the certificate-authority": config(
        ELSEWHERE | {"certificate-authority": "ca.crt"}
    ),
    "certificate-authority-data of .* is not base64": config(
        ELSEWHERE | {"certificate-authority-data": "-----"}
    ),
    "is not a PEM certificate": config(
        ELSEWHERE | {"certificate-authority-data": base64.b64encode(b"x").decode()}
    ),
    "both a certificate-authority and insecure": config(
        ELSEWHERE | {"certificate-authority-data": "eA==", "insecure-skip-tls-verify": True}
    ),
    "needs both a client-certificate and its client-key": config(
        ELSEWHERE, {"client-certificate-data": "eA=="}
    ),
    "cannot read .*token, the token file": config(ELSEWHERE, {"tokenFile": "token"}),
    "must be one line of ASCII": config(ELSEWHERE, {"token": f"{SECRET}\nmore"}),
    "but no user: set `as`": config(ELSEWHERE, {"as-groups": ["a"]}),
    "auth-provider 'gcp'.* exec plugin": config(ELSEWHERE, {"auth-provider": {"name": "gcp"}}),
    "needs a command, and apiVersion": config(ELSEWHERE, {"exec": {"command": "a"}}),
}


@pytest.mark.parametrize("expected", FAULTS)
@pytest.mark.promise(name="credentials")
async def test_a_fault_gets_one_line_that_names_it_and_no_credential(tmp_path, monkeypatch, expected):
    monkeypatch.setenv("KUBECONFIG", write_all(tmp_path, FAULTS[expected]))
    with pytest.raises(ConfigError) as caught:
        await Kube.connect()
    assert re.search(expected, str(caught.value))
    assert str(caught.value).isprintable()
    assert SECRET not in str(caught.value)
