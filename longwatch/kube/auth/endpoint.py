"""How to reach the API server: its address, any proxy in between, and the TLS settings."""

import base64
import ipaddress
import os
import ssl
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any
from urllib.parse import quote

from yarl import URL

from longwatch.kube.auth.kubeconfig import KubeContext, is_true
from longwatch.kube.errors import ConfigError
from longwatch.kube.kinds import Json

_WEB_SCHEMES = ("http", "https")
_SOCKS_SCHEMES = ("socks5", "socks5h")


class _FixedNameContext(ssl.SSLContext):
    """Expects the kubeconfig's tls-server-name, which aiohttp_socks does not pass on."""

    server_name: str

    def wrap_bio(self, *arguments: Any, **options: Any) -> ssl.SSLObject:
        options["server_hostname"] = self.server_name
        return super().wrap_bio(*arguments, **options)


class Endpoint:
    def __init__(self, context: KubeContext) -> None:
        cluster = context.cluster
        self.origin = context.origin
        self.authority = pem(cluster, "certificate-authority", self.origin)
        self.insecure = is_true(cluster.get("insecure-skip-tls-verify"))
        if self.authority and self.insecure:
            raise ConfigError(
                f"{self.origin} has both a certificate-authority and insecure-skip-tls-verify: keep one"
            )
        url = _url(cluster.get("server", ""), "https", f"the server of {self.origin}", _WEB_SCHEMES)
        self.server = str(url.with_user(None).with_query(None).with_fragment(None)).rstrip("/")
        self.secure = url.scheme == "https"
        self.server_name: str | None = cluster.get("tls-server-name") if self.secure else None
        proxy = cluster.get("proxy-url") or environment_proxy(
            url, os.environ if context.inherits_proxy else {}
        )
        source = (
            f"the proxy-url of {self.origin}" if "proxy-url" in cluster else f"{url.scheme.upper()}_PROXY"
        )
        proxy_url = _url(proxy, "http", source, _WEB_SCHEMES + _SOCKS_SCHEMES) if proxy else None
        self.socks_proxy = proxy_url if proxy_url and proxy_url.scheme in _SOCKS_SCHEMES else None
        self.http_proxy = None if self.socks_proxy else proxy_url
        # Compression costs both sides more than it saves unless the network is slow.
        self.compress = not is_true(cluster.get("disable-compression")) and not _is_loopback(url.host or "")
        self._tls: tuple[bytes | None, ssl.SSLContext] = (None, self._new_tls(None))

    def tls(self, certificate: bytes | None) -> ssl.SSLContext:
        """The TLS context that presents `certificate`, a PEM chain followed by its key."""
        if certificate != self._tls[0]:
            # aiohttp pools connections by context, so those with the old certificate are not used again.
            self._tls = (certificate, self._new_tls(certificate))
        return self._tls[1]

    def _new_tls(self, certificate: bytes | None) -> ssl.SSLContext:
        # Python's default context is strict, and refuses an authority that has no key identifier. Many
        # clusters have such an authority, and kubectl accepts it.
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        if self.socks_proxy and self.server_name:
            context = _FixedNameContext(ssl.PROTOCOL_TLS_CLIENT)
            context.server_name = self.server_name
        try:
            if self.insecure:
                context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
            elif self.authority:
                context.load_verify_locations(cadata=self.authority.decode("ascii", "ignore"))
            else:
                context.load_default_certs()
        except (ssl.SSLError, ValueError):
            raise ConfigError(
                f"the certificate-authority of {self.origin} is not a PEM certificate"
            ) from None
        context.verify_flags |= ssl.VERIFY_X509_PARTIAL_CHAIN
        if certificate:
            self._present(context, certificate)
        return context

    def _present(self, context: ssl.SSLContext, certificate: bytes) -> None:
        # OpenSSL loads a key only from a file. Only we can read this one, and it is removed at once.
        with tempfile.TemporaryDirectory(dir=memory_folder()) as folder:
            Path(folder, "client.pem").write_bytes(certificate)
            try:
                context.load_cert_chain(Path(folder, "client.pem"), password="")
            except ssl.SSLError as error:
                fault = "are not a matching, unencrypted PEM pair"
                if (error.reason or "").endswith("KEY_TOO_SMALL"):
                    fault = "are refused because a key is too small: reissue them with 2048 bits or more"
                elif (error.reason or "").endswith("MD_TOO_WEAK"):
                    fault = "are refused because the signature is too weak: reissue them with SHA-256"
                raise ConfigError(f"the client certificate and key of {self.origin} {fault}") from None


def memory_folder() -> str | None:
    """Where to put a temporary file so that it stays off the disk. None means the system's default."""
    return "/dev/shm" if os.access("/dev/shm", os.W_OK) else None


def pem(entry: Json, key: str, origin: str) -> bytes | None:
    """What an entry gives inline as `<key>-data`, or in the file that `<key>` names."""
    try:
        if data := entry.get(f"{key}-data"):
            return base64.b64decode("".join(data.split()), validate=True)
        return Path(entry[key]).read_bytes().removeprefix(b"\xef\xbb\xbf") if key in entry else None
    except OSError as error:
        raise ConfigError(f"cannot read {entry[key]}, the {key} of {origin}: {error.strerror}") from None
    except ValueError:
        raise ConfigError(f"the {key}-data of {origin} is not base64: encode the whole PEM file") from None


def impersonation(context: KubeContext) -> list[tuple[str, str]]:
    """The headers for a user's `as`, `as-uid`, `as-groups` and `as-user-extra`."""
    user = context.user
    headers = [("Impersonate-Group", str(group)) for group in user.get("as-groups", ())]
    for key, values in user.get("as-user-extra", {}).items():
        name = f"Impersonate-Extra-{quote(str(key), safe='')}"
        headers += [(name, str(value)) for value in (values if isinstance(values, list) else [values])]
    if "as-uid" in user:
        headers.append(("Impersonate-Uid", user["as-uid"]))
    if "as" in user:
        headers.append(("Impersonate-User", user["as"]))
    elif headers:
        raise ConfigError(f"{context.origin} impersonates a uid, groups or extras but no user: set `as`")
    if not all(value.isprintable() for _, value in headers):
        raise ConfigError(f"{context.origin} has a control character in `as` or a field beside it: remove it")
    return headers


def environment_proxy(server: URL, environ: Mapping[str, str]) -> str | None:
    """The proxy that kubectl would choose. Unlike Python's rules, these allow CIDR ranges in NO_PROXY."""

    def setting(name: str) -> str:
        return environ.get(name.upper()) or environ.get(name) or ""

    host = (server.host or "").lower()
    exceptions = filter(None, (entry.strip() for entry in setting("no_proxy").lower().split(",")))
    if _is_loopback(host) or any(_exempts(entry, host, server.port) for entry in exceptions):
        return None
    return setting(f"{server.scheme}_proxy") or None


def _exempts(entry: str, host: str, port: int | None) -> bool:
    if entry == "*":
        return True
    entry = entry.removesuffix(f":{port}") if entry.count(":") == 1 or entry.startswith("[") else entry
    try:
        return ipaddress.ip_address(host) in ipaddress.ip_network(entry.strip("[]"), strict=False)
    except ValueError:
        domain = entry.removeprefix("*")
        return host.endswith(domain) if domain.startswith(".") else f".{host}".endswith(f".{entry}")


def _is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


def _url(text: str, scheme: str, what: str, supported: tuple[str, ...]) -> URL:
    # Errors never quote the text, since a URL can hold a password.
    try:
        url = URL(text if "://" in text else f"{scheme}://{text}")
    except ValueError:
        url = URL()
    if not url.host:
        raise ConfigError(f"{what} is missing or not a URL: write it as {scheme}://host:port")
    if url.scheme not in supported:
        raise ConfigError(f"{what} uses {url.scheme}, which is not supported: use {' or '.join(supported)}")
    return url
