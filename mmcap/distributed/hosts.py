"""Several hosts that run one command on shared files or URLs. One, the lead, does all writing.

Every host must make the same calls to this module, in the same order. A host that fails exits at
once, and JAX ends the others when its heartbeat stops.
"""

import os
import re
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from functools import partial
from typing import Any

import jax
import numpy as np
from jax.experimental import multihost_utils

from mmcap.io import console, storage, urls
from mmcap.io.errors import MmcapError

_MESSAGE = 4096  # bytes
_HEARTBEAT_TIMEOUT = 20  # seconds
_LOOPBACK = ("localhost", "127.0.0.1")
_VISIBLE_DEVICES = ("jax_cuda_visible_devices", "jax_rocm_visible_devices")
_alone: ContextVar[bool] = ContextVar("alone", default=False)
_lead = 0  # its process index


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
        heartbeat_timeout_seconds=_HEARTBEAT_TIMEOUT,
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
    jax.distributed.initialize(heartbeat_timeout_seconds=_HEARTBEAT_TIMEOUT)
    if _alone_on_node() and not os.environ.get("JAX_LOCAL_DEVICE_IDS"):
        for name, devices in visible.items():
            jax.config.update(name, devices)


def _exit_after_reporting(
    usual_hook: Callable[..., object], kind: type[BaseException], error: BaseException, trace: Any
) -> None:
    """A usual exit would wait for the other hosts, and its heartbeat would keep them waiting."""
    try:
        if isinstance(error, jax.errors.JaxRuntimeError | ValueError) and "Gloo" in str(error):
            print("error: another host has failed or cannot be reached.", file=sys.stderr)
        else:
            usual_hook(kind, error, trace)
        sys.stdout.flush()
    finally:
        os._exit(1)


def connect() -> None:
    """Join the hosts that the environment names. JAX looks for a cluster only if told `auto`."""
    global _lead
    address = os.environ.get("MMCAP_COORDINATOR")
    if not address or jax.distributed.is_initialized():
        return
    if "JAX_ENABLE_PREEMPTION_SERVICE" not in os.environ:
        jax.config.update("jax_enable_preemption_service", False)  # it would take SIGTERM from us
    if address == "auto":
        _initialize_in_cluster()
    else:
        _initialize(address)
    sys.excepthook = partial(_exit_after_reporting, sys.excepthook)
    # This also opens JAX's connections now, while no host keeps the others waiting.
    _lead = largest(jax.process_index() if os.environ.get("MMCAP_LEAD") == "1" else 0)
    if not is_lead():
        console.silence()


def is_lead() -> bool:
    """The lead is the host that has MMCAP_LEAD=1, or else process 0."""
    return jax.process_index() == _lead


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
    return multihost_utils.process_allgather(tree, tiled=True)


def largest(number: int) -> int:
    """The largest of the hosts' numbers."""
    return int(joined(np.array([number], np.int32)).max())


def summed(number: float) -> float:
    """The sum of the hosts' numbers. They travel as bytes, since JAX would round them."""
    return float(joined(np.array([number], np.float64).view(np.uint8)).view(np.float64).sum())


def _from_lead(text: str) -> str:
    """Send the lead's text to all hosts."""
    sent = text.encode(errors="replace") if is_lead() else b""
    rows = joined(np.frombuffer(sent[:_MESSAGE].ljust(_MESSAGE, b"\0"), np.uint8)[None])
    return rows.max(axis=0).tobytes().rstrip(b"\0").decode(errors="ignore")


def on_lead(write: Callable[..., object], *arguments: Any) -> None:
    """Have the lead call `write` while the others wait. If it fails, they all do.

    What it writes to the mirror of a URL is uploaded, and the others then download it.
    """
    if jax.process_count() == 1:
        write(*arguments)
        storage.push()
        return
    uploaded, fault = False, ""
    if is_lead():
        try:
            write(*arguments)
            uploaded = storage.push()
        except (MmcapError, OSError) as error:
            fault = urls.named(error) or repr(error)
    if fault := _from_lead(fault):
        raise MmcapError(fault)
    if largest(uploaded) and not is_lead():
        storage.pull()


@dataclass(frozen=True)
class Shard:
    number: int = 1
    count: int = 1

    def __str__(self) -> str:
        return f"{self.number}-of-{self.count}"

    def rows(self, total: int) -> range:
        """This shard's part of a list: one stretch, as long as the others to within one."""
        return range(total * (self.number - 1) // self.count, total * self.number // self.count)


def own_shard(given: str | None) -> Shard:
    """The shard "K/N" or else the whole, divided further among the hosts of a distributed job."""
    match = re.fullmatch(r"\s*(\d+)\s*/\s*(\d+)\s*", "1/1" if given is None else given)
    if match is None or not 1 <= int(match[1]) <= int(match[2]):
        raise MmcapError(f"--shard takes K/N, with K from 1 to N, as in 2/8, not {given!r}.")
    connect()
    number, count = int(match[1]), int(match[2])
    before = (number - 1) * jax.process_count() + jax.process_index()
    return Shard(before + 1, count * jax.process_count())
