"""Starting several hosts as processes on loopback."""

import os
import socket
import subprocess
import sys
from contextlib import contextmanager


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as free:
        return free.getsockname()[1]


@contextmanager
def hosts_running(program, arguments, logs, environments=({}, {})):
    """Yield a process for each environment. Their stderr goes to log0, log1 and so on in `logs`."""
    shared = os.environ | {
        "MMCAP_COORDINATOR": f"127.0.0.1:{free_port()}",
        "MMCAP_HOSTS": str(len(environments)),
    }
    # JAX warns of proxy variables, and loopback needs none.
    shared = {name: value for name, value in shared.items() if "_proxy" not in name.lower()}
    processes = []
    try:
        for host, own in enumerate(environments):
            with (logs / f"log{host}").open("w") as log:
                process = subprocess.Popen(
                    [sys.executable, "-c", program, *map(str, arguments)],
                    env=shared | {"MMCAP_HOST_ID": str(host)} | own,
                    stdout=subprocess.PIPE,
                    stderr=log,
                    text=True,
                )
            processes.append(process)
        yield processes
    finally:
        for process in processes:
            process.kill()
            process.wait()
            process.stdout.close()
