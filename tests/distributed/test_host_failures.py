"""An error or a death on one host ends all of them, and the failing host says why."""

import platform
import signal
import sys

import jax
import pytest
from cluster import hosts_running

from mmcap.distributed import hosts

# The real program, with a fault in place of training.
PROGRAM = """
import os, sys, time, mmcap
from mmcap.distributed import hosts
from mmcap.cli import main

def refuse():
    raise mmcap.MmcapError("the disk is full.")

def train(*arguments, **options):
    hosts.largest(0)
    print("ready", flush=True)
    exec(os.environ["FAULT"])
    hosts.largest(0)

mmcap.train = train
main()
"""
WAIT, BUSY = "", "time.sleep(300)"
KILL = "time.sleep(0.5); os.kill(os.getpid(), 9)"
FULL = f"error: the disk is full. (reported by {platform.node()})\n"
# What each host does, the host at fault, its exit status, and the end of what it says.
FAULTS = {
    "an error": ([WAIT, "refuse()"], 1, 1, FULL),
    "an error while the lead writes": (["hosts.on_lead(refuse)"] * 2, 0, 1, FULL),
    "a bug": (["1 / 0", WAIT], 0, 1, "ZeroDivisionError: division by zero\n"),
    "a death that only the heartbeat shows": ([BUSY, KILL], 1, -signal.SIGKILL, ""),
    "the lead's death": ([KILL, BUSY], 0, -signal.SIGKILL, ""),
    "an early exit": ([WAIT, "sys.exit(3)"], 1, 3, ""),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_a_failure_of_one_host_ends_all(fault, tmp_path):
    actions, culprit, status, said = FAULTS[fault]
    arguments = ["train", "config", "--data", "data", "--out", "run"]
    environments = [{"FAULT": action, "JAX_NUM_CPU_DEVICES": "1"} for action in actions]
    with hosts_running(PROGRAM, arguments, tmp_path, environments) as processes:
        assert processes[culprit].stdout.readline() == "ready\n"
        assert processes[culprit].wait(30) == status
        assert processes[1 - culprit].wait(30)
    log = (tmp_path / f"log{culprit}").read_text()
    own = [line for line in log.splitlines(keepends=True) if "[Gloo]" not in line]
    if fault == "a bug":
        assert own[0].startswith("Traceback")
        own = own[-1:]
    assert "".join(own) == said
    assert "Traceback" not in (tmp_path / f"log{1 - culprit}").read_text()


SLURM = {"SLURM_NTASKS": "2", "SLURM_STEP_NUM_NODES": "2"}


@pytest.mark.parametrize(
    ("environment", "visible"),
    [
        (SLURM, "all"),
        (SLURM | {"SLURM_NTASKS": "8"}, "0"),
        (SLURM | {"JAX_LOCAL_DEVICE_IDS": "0"}, "0"),
        ({"OMPI_COMM_WORLD_LOCAL_SIZE": "1"}, "all"),
        (SLURM | {"OMPI_COMM_WORLD_LOCAL_SIZE": "4"}, "0"),
    ],
)
def test_a_task_with_a_node_to_itself_sees_all_its_gpus(monkeypatch, environment, visible):
    settings = ("jax_cuda_visible_devices", "jax_rocm_visible_devices")
    before = {
        name: jax.config.values[name] for name in (*settings, "jax_enable_preemption_service")
    }

    def initialize(heartbeat_timeout_seconds):
        """Stands in for cluster detection, which gives a task the GPU of its local number."""
        for name in settings:
            jax.config.update(name, "0")

    monkeypatch.setattr(jax.distributed, "initialize", initialize)
    monkeypatch.setattr(sys, "excepthook", sys.excepthook)
    for name, value in (environment | {"MMCAP_COORDINATOR": "auto"}).items():
        monkeypatch.setenv(name, value)
    try:
        hosts.connect()
        assert [jax.config.values[name] for name in settings] == [visible, visible]
    finally:
        for name, value in before.items():
            jax.config.update(name, value)
