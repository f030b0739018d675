"""Gets two minor releases of PostgreSQL from conda-forge. `python releases.py` prints their folder."""

import asyncio
import fcntl
import os
import shutil
import sys
import tempfile
from pathlib import Path

import rattler

OLD, NEW = "17.9", "17.10"
# Not in the home folder, because root's servers run as another user, who cannot reach that.
FOLDER = Path(tempfile.gettempdir(), f"longwatch-postgres-{os.getuid()}")


async def install(version: str) -> None:
    records = await rattler.solve(
        ["conda-forge"],
        [f"postgresql=={version}"],
        gateway=rattler.Gateway(cache_dir=FOLDER / "index"),
        virtual_packages=rattler.VirtualPackage.detect(),
    )
    await rattler.install(records, FOLDER / version, cache_dir=FOLDER / "packages", show_progress=False)


def main() -> None:
    os.umask(0o022)
    FOLDER.mkdir(exist_ok=True)
    if FOLDER.lstat().st_uid != os.getuid():
        sys.exit(f"{FOLDER} belongs to another user")
    with (FOLDER / "lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        for version in (OLD, NEW):
            if not (complete := FOLDER / version / "complete").exists():
                shutil.rmtree(FOLDER / version, ignore_errors=True)
                asyncio.run(install(version))
                complete.touch()
    print(FOLDER, flush=True)


if __name__ == "__main__":
    main()
    os._exit(0)  # Rattler's threads may still be running, which is unsafe while the interpreter shuts down.
