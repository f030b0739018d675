"""The files that containers have left on a simulated node. They outlast its reboots, and the kubelet."""

import hashlib
from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class HostFiles:
    """Each path is kept under its hash, so that no rule can name a file of this machine."""

    folder: Path

    def read(self, path: str) -> str | None:
        file = self._file(path)
        return file.read_text() if file.exists() else None

    def write(self, path: str, content: str = "") -> None:
        self.folder.mkdir(parents=True, exist_ok=True)
        self._file(path).write_text(content)

    def _file(self, path: str) -> Path:
        return self.folder / hashlib.sha256(path.rstrip("/").encode()).hexdigest()
