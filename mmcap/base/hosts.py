"""Several hosts that run one command on a shared file system. Host 0, the lead, does all writing.

Every host must make the same calls to this module, in the same order.
"""

import os
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax.experimental import multihost_utils

from mmcap.base import console
from mmcap.base.errors import MmcapError

_MESSAGE = 4096  # bytes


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
        coordinator_bind_address=address if host in ("localhost", "127.0.0.1") else None,
    )


def connect() -> None:
    """Join the hosts that the environment names. JAX looks for a cluster only if told `auto`."""
    address = os.environ.get("MMCAP_COORDINATOR")
    if not address or jax.distributed.is_initialized():
        return
    jax.config.update("jax_enable_preemption_service", False)  # it would take SIGTERM from us
    if address == "auto":
        jax.distributed.initialize()
    else:
        _initialize(address)
    if jax.process_index():
        console.silence()
    largest(0)  # opens the connections now, while no host keeps the others waiting


def own_share(rows: np.ndarray) -> np.ndarray:
    """This host's part of a batch's rows."""
    return np.split(rows, jax.process_count())[jax.process_index()]


def joined(tree: Any) -> Any:
    """The rows of all hosts, in the order of `own_share`."""
    return multihost_utils.process_allgather(tree, tiled=True) if jax.process_count() > 1 else tree


def largest(number: int) -> int:
    """The largest of the hosts' numbers."""
    return int(joined(np.array([number], np.int32)).max())


def summed(number: float) -> float:
    """The sum of the hosts' numbers. They travel as bytes, since JAX would round them."""
    return float(joined(np.array([number], np.float64).view(np.uint8)).view(np.float64).sum())


def on_lead(write: Callable[..., object], *arguments: Any) -> None:
    """Have the lead call `write` while the others wait. If it fails, they all do."""
    if jax.process_count() == 1:
        write(*arguments)
        return
    fault = ""
    if jax.process_index() == 0:
        try:
            write(*arguments)
        except (MmcapError, OSError) as error:
            fault = str(error)
    sent = np.frombuffer(fault.encode(errors="replace")[:_MESSAGE].ljust(_MESSAGE), np.uint8)
    if fault := joined(sent)[:_MESSAGE].tobytes().decode(errors="ignore").strip():
        raise MmcapError(fault)
