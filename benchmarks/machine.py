"""CPU time, memory and hardware, as Linux reports them, and the versions of the servers."""

import os
import platform
import re
from contextlib import suppress
from pathlib import Path

from longwatch.process.binaries import find_binary
from longwatch.process.children import run

_TICKS = os.sysconf("SC_CLK_TCK")


def cpu_seconds(pid: int) -> float:
    fields = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()
    return (int(fields[11]) + int(fields[12])) / _TICKS


def bytes_read(pid: int) -> int:
    """What the process has taken in through `read`, which uvloop calls and Temporal's client does not."""
    return _field(f"/proc/{pid}/io", "rchar")


def connections(pid: int, port: int) -> int:
    """How many IPv4 connections the process has open to that port."""
    sockets = set()
    for descriptor in Path(f"/proc/{pid}/fd").iterdir():
        with suppress(FileNotFoundError):
            sockets.add(str(descriptor.readlink()))
    rows = (line.split() for line in Path(f"/proc/{pid}/net/tcp").read_text().splitlines()[1:])
    return sum(row[2].endswith(f":{port:04X}") and f"socket:[{row[9]}]" in sockets for row in rows)


def busy_seconds() -> float:
    """The CPU time of everything on the machine, and what a hypervisor took from it."""
    user, nice, system, _, _, irq, softirq, steal = map(int, Path("/proc/stat").read_text().split()[1:9])
    return (user + nice + system + irq + softirq + steal) / _TICKS


def mebibytes(pid: int, *, peak: bool = False) -> float:
    return _field(f"/proc/{pid}/status", "VmHWM" if peak else "VmRSS") / 1024


def hardware() -> str:
    model = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    memory = _field("/proc/meminfo", "MemTotal") / 2**20
    cores = len(os.sched_getaffinity(0))
    return f"{cores} cores of {model[1] if model else platform.machine()}, {memory:.0f} GiB, Linux"


def server_version(program: str) -> str:
    """The full version of the program that a stack runs."""
    said = run([find_binary(program), "--version"], env={"PATH": os.environ["PATH"]}, timeout=60).stdout
    return match[0] if (match := re.search(r"\d+\.\d+\.\d+", said)) else "unknown"


def _field(file: str, name: str) -> int:
    return int(Path(file).read_text().partition(f"{name}:")[2].split()[0])
