"""Several hosts that run one command on shared files or URLs. Host 0, the lead, does all writing.

Every host must make the same calls to this module, in the same order.
"""

import os
import secrets
import socket
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import jax
import numpy as np
from jax.experimental import multihost_utils

from mmcap.base import console, mirror, urls, watch
from mmcap.base.errors import MmcapError

_MESSAGE = 4096  # bytes
_LOOPBACK = ("localhost", "127.0.0.1")
_VISIBLE_DEVICES = ("jax_cuda_visible_devices", "jax_rocm_visible_devices")
_alone: ContextVar[bool] = ContextVar("alone", default=False)


def _initialize(address: str) -> None:
    count, index = (os.environ.get(name, "") for name in ("MMCAP_HOSTS", "MMCAP_HOST_ID"))
    host, _, port = address.rpartition(":")
    if not (host and all(map(str.isdecimal, (port, count, index))) and int(index) < int(count)):
        raise MmcapError(
            f"MMCAP_COORDINATOR is {address!r}, MMCAP_HOSTS {count!r} and MMCAP_HOST_ID {index!r}. "
            "Set them to host 0's HOST:PORT, the number of hosts, and this one's number from 0."
        )
    jax.distributed.initialize(
        address,
        int(count),
        int(index),
        cluster_detection_method="deactivate",
        coordinator_bind_address=address if host in _LOOPBACK else None,
    )


def _alone_on_node() -> bool:
    """Whether Open MPI or Slurm has started one task on each node."""
    if "OMPI_COMM_WORLD_LOCAL_SIZE" in os.environ:
        return os.environ["OMPI_COMM_WORLD_LOCAL_SIZE"] == "1"
    tasks = os.environ.get("SLURM_NTASKS")
    return tasks is not None and tasks == os.environ.get("SLURM_STEP_NUM_NODES")


def _initialize_in_cluster() -> None:
    """JAX gives each task of a cluster one GPU. A task with a node to itself gets all back."""
    visible = {name: jax.config.values[name] for name in _VISIBLE_DEVICES}
    jax.distributed.initialize()
    if _alone_on_node() and not os.environ.get("JAX_LOCAL_DEVICE_IDS"):
        for name, devices in visible.items():
            jax.config.update(name, devices)


def _from_lead(text: str) -> str:
    sent = np.frombuffer(text.encode(errors="replace")[:_MESSAGE].ljust(_MESSAGE), np.uint8)
    return joined(sent)[:_MESSAGE].tobytes().decode(errors="ignore").strip()


def _start_watch(lead: str) -> None:
    """Connect each host to the lead, whose name is given unless JAX has found the cluster."""
    index, count = jax.process_index(), jax.process_count()
    links: list[watch.Link] = []
    if index == 0:
        with watch.listen(lead if lead in _LOOPBACK else "", count) as server:
            token = secrets.token_hex()
            _from_lead(f"{socket.gethostname()} {server.getsockname()[1]} {token}")
            if not (failed := largest(0)):
                links = watch.accept(server, token, count - 1)
    else:
        name, port, token = _from_lead("").split()
        link = watch.dial((lead or name, int(port)), token, index, name)
        if not (failed := largest(0 if link else index)) and link:
            links = [link]
    if failed:
        console.warn(
            f"host {failed} cannot open a second connection to host 0. If a host fails, the "
            "others may wait for minutes. Allow all TCP ports between the hosts."
        )
    else:
        watch.start(index, links)


def connect() -> None:
    """Join the hosts that the environment names. JAX looks for a cluster only if told `auto`."""
    address = os.environ.get("MMCAP_COORDINATOR")
    if not address or jax.distributed.is_initialized():
        return
    jax.config.update("jax_enable_preemption_service", False)  # it would take SIGTERM from us
    if address == "auto":
        _initialize_in_cluster()
    else:
        _initialize(address)
    if jax.process_index():
        console.silence()
    if jax.process_count() > 1:
        # This also opens JAX's connections now, while no host keeps the others waiting.
        _start_watch(address.rpartition(":")[0].strip("[]"))


@contextmanager
def alone() -> Iterator[None]:
    """Within this block, a host keeps whole batches to itself and waits for no other host."""
    token = _alone.set(True)
    try:
        yield
    finally:
        _alone.reset(token)


def own_share(rows: np.ndarray) -> np.ndarray:
    """This host's part of a batch's rows."""
    if _alone.get():
        return rows
    return np.split(rows, jax.process_count())[jax.process_index()]


def joined(tree: Any) -> Any:
    """The rows of all hosts, in the order of `own_share`."""
    if jax.process_count() == 1 or _alone.get():
        return tree
    watch.count_exchange()
    return multihost_utils.process_allgather(tree, tiled=True)


def largest(number: int) -> int:
    """The largest of the hosts' numbers."""
    return int(joined(np.array([number], np.int32)).max())


def summed(number: float) -> float:
    """The sum of the hosts' numbers. They travel as bytes, since JAX would round them."""
    return float(joined(np.array([number], np.float64).view(np.uint8)).view(np.float64).sum())


def on_lead(write: Callable[..., object], *arguments: Any) -> None:
    """Have the lead call `write` while the others wait. If it fails, they all do.

    What it writes to the mirror of a URL is uploaded, and the others then download it.
    """
    if jax.process_count() == 1:
        write(*arguments)
        mirror.push()
        return
    outcome = ""
    if jax.process_index() == 0:
        try:
            write(*arguments)
            outcome = "uploaded" if mirror.push() else "done"
        except (MmcapError, OSError) as error:
            outcome = f"failed {urls.named(error)}"
    status, _, fault = _from_lead(outcome).partition(" ")
    if status == "failed":
        raise watch.LeadError(fault)
    if status == "uploaded" and jax.process_index():
        mirror.pull()
