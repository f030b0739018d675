import os
import signal
import socket
import subprocess
import sys
import threading
from contextlib import closing
from pathlib import Path

import pytest

from longwatch.local.ports import HOST, Ports
from longwatch.process.children import Child
from longwatch.testing import eventually

HOLD_A_STACK = """
import signal
from longwatch.local.stack import Stack

signal.signal(signal.SIGINT, lambda *_: print(stack.kubectl("get", "--raw=/livez").stdout, flush=True))
with Stack() as stack:
    print(stack.directory, flush=True)
    while True:
        signal.pause()
"""


def living():
    """The parent of every process, by process id."""
    rows = subprocess.check_output(["ps", "-A", "-o", "pid=", "-o", "ppid=", "-o", "stat="], text=True)
    return {
        int(pid): int(parent) for pid, parent, state in map(str.split, rows.splitlines()) if state[0] != "Z"
    }


@pytest.mark.server
@pytest.mark.slow
async def test_servers_outlast_ctrl_c_but_not_a_killed_parent():
    command = [sys.executable, "-c", HOLD_A_STACK]
    with Child(command, stdout=subprocess.PIPE, text=True) as parent:
        directory = Path(parent.stdout.readline().strip())
        assert (directory / "kubeconfig").exists()
        children = {pid for pid, its_parent in living().items() if its_parent == parent.pid}
        assert len(children) >= 6

        os.killpg(os.getpgid(parent.pid), signal.SIGINT)  # As a terminal does.
        assert parent.stdout.readline() == "ok\n"
        assert children <= living().keys()
        parent.kill()
    await eventually(lambda: not children & living().keys())
    await eventually(lambda: not directory.exists())


def test_a_child_outlives_the_thread_that_started_it():
    started, pipe = [], subprocess.PIPE
    thread = threading.Thread(target=lambda: started.append(Child(["cat"], stdin=pipe, stdout=pipe)))
    thread.start()
    thread.join()
    assert started[0].communicate(b"alive") == (b"alive", None)


async def test_stopping_ends_a_child_that_ignores_sigterm_and_its_own_children():
    with Child(["sh", "-c", "trap '' TERM; sleep 600 & echo $!; wait"], stdout=subprocess.PIPE) as child:
        grandchild = int(child.stdout.readline())
        assert child.stop(grace=0.1) == -signal.SIGKILL
    await eventually(lambda: grandchild not in living())


@pytest.mark.skipif(sys.platform != "linux", reason="ports are reserved on Linux only")
def test_a_reserved_port_goes_to_no_other_stack_but_takes_a_server():
    with closing(Ports()) as one, closing(Ports()) as other:
        # Unreserved, 300 ports each would collide several times.
        assert len({ports[str(number)] for ports in (one, other) for number in range(300)}) == 600
        with socket.create_server((HOST, one["0"])), socket.create_connection((HOST, one["0"])):
            pass
