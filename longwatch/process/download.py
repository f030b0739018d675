"""A script: `download.py FOLDER SPEC...` unpacks conda-forge packages into FOLDER/prefix.

Progress goes to stderr, and the cause of a failure to stdout.
"""

import asyncio
import os
import sys
from pathlib import Path

import rattler


async def download(folder: Path, specs: list[str]) -> None:
    records = await rattler.solve(
        ["conda-forge"],
        specs,
        gateway=rattler.Gateway(cache_dir=folder / "index"),
        virtual_packages=rattler.VirtualPackage.detect(),
    )
    # The programs are self-contained Go binaries, so their packages' dependencies are not needed.
    names = {spec.partition("==")[0] for spec in specs}
    await rattler.install(
        [record for record in records if record.name.normalized in names],
        folder / "prefix",
        cache_dir=folder / "packages",
        show_progress=sys.stderr.isatty(),
    )


if __name__ == "__main__":
    try:
        asyncio.run(download(Path(sys.argv[1]), sys.argv[2:]))
    except Exception as error:
        print(error, flush=True)
        os._exit(1)
    os._exit(0)  # Rattler's threads may still be running, which is unsafe while the interpreter shuts down.
