"""What a profile and its Secret may say. These need no server."""

import base64
import json

import pytest
import yaml

from longwatch.kube import ConfigError
from longwatch.kube.auth.endpoint import Endpoint
from longwatch.kube.auth.profiles import from_provider, from_secret, read_providers

TOKEN = "s3cr3t.0123456789abcdef"
EXTRA = "clusterprofiles.multicluster.x-k8s.io/exec/additional-"


def kubeconfig(cluster=None, user=None):
    return {
        "current-context": "c",
        "contexts": [{"name": "c", "context": {"cluster": "c", "user": "u"}}],
        "clusters": [{"name": "c", "cluster": {"server": "https://a.example:6443/east"} | (cluster or {})}],
        "users": [{"name": "u", "user": {"token": TOKEN} | (user or {})}],
    }


def secret(content, key="value"):
    content = content if isinstance(content, bytes) else yaml.safe_dump(content).encode()
    return {
        "metadata": {"namespace": "fleet", "name": "a-kubeconfig"},
        "data": {key: base64.b64encode(content)},
    }


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (kubeconfig(user={"exec": {"command": "touch"}}), "`exec`"),
        (kubeconfig(user={"auth-provider": {"name": "oidc"}}), "`auth-provider`"),
        (kubeconfig(user={"tokenFile": "/var/run/token"}), "`tokenFile`"),
        (kubeconfig(user={"client-certificate": "a.crt"}), "`client-certificate`"),
        (kubeconfig(user={"client-key": "a.key"}), "`client-key`"),
        (kubeconfig(user={"as": "admin"}), "`as`"),
        (kubeconfig(user={TOKEN: "x"}), "an unknown field"),
        (kubeconfig(user={"token": ""}), "no token"),
        (kubeconfig({"certificate-authority": "/etc/ca.crt"}), "`certificate-authority`"),
        (kubeconfig({"insecure-skip-tls-verify": True}), "`insecure-skip-tls-verify`"),
        (kubeconfig({"server": "http://a.example"}), "https://"),
        (kubeconfig({"server": ""}), "https://"),
        (kubeconfig() | {"current-context": ""}, "current-context"),
        (kubeconfig() | {"users": []}, "names user 'u'"),
        (f"users: [{TOKEN}".encode(), "not valid YAML"),
        (b"", "no kubeconfig in its key `value`"),
        (b"# " + b"x" * 200_000, "over 128 KiB"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_secret_with_anything_but_inline_credentials_is_refused_by_name(content, cause):
    with pytest.raises(ConfigError) as raised:
        from_secret(secret(content))
    assert cause in str(raised.value)
    assert "Secret fleet/a-kubeconfig" in str(raised.value)
    assert TOKEN not in str(raised.value)


@pytest.mark.parametrize(
    "save",
    [
        lambda config: json.dumps(config, indent="\t").encode(),
        lambda config: b"\xef\xbb\xbf" + yaml.safe_dump(config).replace("\n", "\r\n").encode(),
        lambda config: yaml.safe_dump(config).encode("utf-16"),
    ],
)
def test_a_kubeconfig_is_read_however_it_was_saved(save):
    config = kubeconfig({"insecure-skip-tls-verify": False})
    assert from_secret(secret(save(config))).user == {"token": TOKEN}


def test_a_members_address_keeps_its_path_and_takes_no_proxy_from_the_environment(monkeypatch):
    monkeypatch.setenv("HTTPS_PROXY", "http://proxy.example:3128")
    endpoint = Endpoint(from_secret(secret(kubeconfig())))
    assert (endpoint.server, endpoint.http_proxy) == ("https://a.example:6443/east", None)


@pytest.fixture
def providers(tmp_path):
    def read(*entries):
        plugin = {"apiVersion": "client.authentication.k8s.io/v1", "args": None}
        plugin["env"] = [{"name": "A", "value": "file"}]
        listed = [each | {"execConfig": plugin | {"command": each["name"]}} for each in entries]
        (tmp_path / "providers.json").write_text(json.dumps({"providers": listed}), "utf-8-sig")
        return read_providers(tmp_path / "providers.json")

    return read


def offer(name, **cluster):
    return {"name": name, "cluster": {"server": f"https://{name}.example"} | cluster}


def test_the_files_order_decides_and_access_providers_win(providers):
    old = [offer("b", server="https://old.example"), offer("c")]
    profile = {"status": {"accessProviders": [offer("a"), offer("b")], "credentialProviders": old}}
    chosen = from_provider(profile, providers({"name": "x"}, {"name": "b"}, {"name": "a"}))
    assert (chosen.cluster["server"], chosen.user["exec"]["command"]) == ("https://b.example", "b")
    assert from_provider(profile, providers({"name": "c"})).cluster["server"] == "https://c.example"
    assert from_provider(profile, providers({"name": "x"})) is None


@pytest.mark.parametrize(
    ("policies", "args", "env"),
    [
        ({}, [], {"A": "file"}),
        ({"profileSourcedCLIArgsPolicy": "Append"}, ["--east"], {"A": "file"}),
        ({"profileSourcedEnvVarsPolicy": "AppendIfNotExists"}, [], {"A": "file", "B": "profile"}),
        ({"profileSourcedEnvVarsPolicy": "Replace"}, [], {"A": "profile", "B": "profile"}),
    ],
)
def test_a_profile_adds_only_what_the_policies_allow_and_only_for_itself(providers, policies, args, env):
    extensions = [
        {"name": f"{EXTRA}args", "extension": ["--east"]},
        {"name": f"{EXTRA}envs", "extension": {"A": "profile", "B": "profile"}},
    ]
    known = providers({"name": "a"} | policies)
    plugin = from_provider({"status": {"accessProviders": [offer("a", extensions=extensions)]}}, known).user[
        "exec"
    ]
    assert (plugin["args"], {each["name"]: each["value"] for each in plugin["env"]}) == (args, env)
    other = from_provider({"status": {"accessProviders": [offer("a")]}}, known).user["exec"]
    assert (other["args"], other["env"]) == ([], [{"name": "A", "value": "file"}])


def test_a_profile_names_no_file_and_cannot_turn_verification_off(providers):
    def chosen(cluster):
        return from_provider(
            {"status": {"accessProviders": [offer("a", **cluster)]}}, providers({"name": "a"})
        )

    assert chosen({"certificate-authority": "/etc/ca.crt"}).cluster == {"server": "https://a.example"}
    with pytest.raises(ConfigError, match="insecure-skip-tls-verify"):
        chosen({"insecure-skip-tls-verify": True})


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (None, "No such file"),
        (b"providers: []", "Invalid JSON"),
        (b"{}", "providers: Field required"),
        ('{"providers": []}'.encode("utf-16"), "UTF-8"),
        (b'{"providers": [{"name": "a"}]}', "providers.0.execConfig"),
    ],
)
def test_a_bad_provider_file_is_refused_with_the_cause(tmp_path, content, cause):
    if content:
        (tmp_path / "providers.json").write_bytes(content)
    with pytest.raises(ConfigError, match=cause):
        read_providers(tmp_path / "providers.json")
