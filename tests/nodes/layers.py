"""Container images as files: a list of tar archives, and the settings that a container starts with."""

import hashlib
import io
import json
import tarfile
from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class Image:
    config: bytes
    layers: list[Path]


def image_of(layers, **settings):
    """An image of uncompressed layers. `settings` are fields of its configuration, such as Entrypoint."""
    rootfs = {"type": "layers", "diff_ids": [digest_of(layer) for layer in layers]}
    config = {"architecture": "amd64", "os": "linux", "config": settings, "rootfs": rootfs}
    return Image(json.dumps(config).encode(), layers)


def read_saved_image(archive, folder):
    """The one image in an archive that `docker save` wrote. Its layers are copied to `folder`."""
    with tarfile.open(archive) as saved:
        [manifest] = json.load(saved.extractfile("manifest.json"))
        layers = [folder / f"saved-{number}" for number in range(len(manifest["Layers"]))]
        for name, layer in zip(manifest["Layers"], layers, strict=True):
            layer.write_bytes(saved.extractfile(name).read())
        return Image(saved.extractfile(manifest["Config"]).read(), layers)


def write_tar(path, files, links=None):
    """An archive of `files`, which maps names to texts or Paths, and of symbolic `links`."""
    with tarfile.open(path, "w") as archive:
        for name, source in files.items():
            content = source.read_bytes() if isinstance(source, Path) else source.encode()
            entry = tarfile.TarInfo(name)
            entry.size, entry.mode = len(content), 0o755 if content.startswith((b"#!", b"\x7fELF")) else 0o644
            archive.addfile(entry, io.BytesIO(content))
        for name, target in (links or {}).items():
            entry = tarfile.TarInfo(name)
            entry.type, entry.linkname = tarfile.SYMTYPE, target
            archive.addfile(entry)
    return path


def digest_of(path):
    with path.open("rb") as file:
        return f"sha256:{hashlib.file_digest(file, 'sha256').hexdigest()}"
