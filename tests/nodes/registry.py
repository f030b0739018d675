"""Serves images on loopback. Stage pods always pull theirs, so a copy in containerd would not do."""

import hashlib
import io
import json
import re
import shutil
import threading
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from longwatch.local.ports import HOST
from tests.nodes.layers import digest_of

_OCI = "application/vnd.oci.image"
_MANIFEST = f"{_OCI}.manifest.v1+json"


class Registry:
    """A repository has one image, which every tag names."""

    def __init__(self):
        self.port = None
        self._manifests, self._blobs = {}, {}

    def add(self, repository, image):
        manifest = {
            "schemaVersion": 2,
            "mediaType": _MANIFEST,
            "config": self._store(image.config, f"{_OCI}.config.v1+json"),
            "layers": [self._store(layer, _layer_type(layer)) for layer in image.layers],
        }
        self._manifests[repository] = self._store(json.dumps(manifest).encode(), _MANIFEST)["digest"]

    def find(self, path):
        """The descriptor and the content that a URL's path names, or None."""
        if match := re.fullmatch(r"/v2/(.+)/(manifests|blobs)/([^?]+)(\?.*)?", path):
            return self._blobs.get(self._manifests.get(match[1]) if match[2] == "manifests" else match[3])
        return None

    def _store(self, content, media_type):
        if isinstance(content, bytes):
            digest, size = f"sha256:{hashlib.sha256(content).hexdigest()}", len(content)
        else:
            digest, size = digest_of(content), content.stat().st_size
        descriptor = {"mediaType": media_type, "digest": digest, "size": size}
        self._blobs[digest] = descriptor, content
        return descriptor


@contextmanager
def serving_images():
    registry = Registry()
    with ThreadingHTTPServer((HOST, 0), _Handler) as server:
        server.registry, registry.port = registry, server.server_port
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield registry
        finally:
            server.shutdown()


def _layer_type(layer):
    with layer.open("rb") as file:
        return f"{_OCI}.layer.v1.tar" + ("+gzip" if file.read(2) == b"\x1f\x8b" else "")


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        if not (found := self.server.registry.find(self.path)):
            self.send_error(404)
            return
        descriptor, content = found
        self.send_response(200)
        self.send_header("Content-Type", descriptor["mediaType"])
        self.send_header("Content-Length", descriptor["size"])
        self.send_header("Docker-Content-Digest", descriptor["digest"])
        self.end_headers()
        if self.command == "GET":
            source = io.BytesIO(content) if isinstance(content, bytes) else content.open("rb")
            with source, suppress(ConnectionError):  # A machine may reboot in mid-pull.
                shutil.copyfileobj(source, self.wfile)

    do_HEAD = do_GET

    def log_message(self, *arguments):
        pass
