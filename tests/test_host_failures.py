"""An error or a death on one host ends all of them, each with one line that names it."""

import re
import signal
import socket
import time

import jax
import pytest
from cluster import blames_the_lead, hosts_running

from mmcap.base import hosts

# The real program, with a stand-in for training that only exchanges numbers between the hosts.
PROGRAM = """
import os, sys, time, mmcap
from mmcap.base import hosts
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
WAIT, BUSY = "", "time.sleep(100)"
KILL = "time.sleep(0.5); os.kill(os.getpid(), 9)"
KILLED = "was killed or cannot be reached, so all hosts stop."
FULL = "failed: the disk is full."
# What each host does, the host at fault, and what is said of it.
FAULTS = {
    "an error": ([WAIT, "refuse()"], 1, FULL),
    "an error while the lead writes": (["hosts.on_lead(refuse)"] * 2, 0, FULL),
    "a bug": (["1 / 0", WAIT], 0, "failed: ZeroDivisionError: division by zero"),
    "a death among three": ([WAIT, BUSY, KILL], 2, KILLED),
    "the lead's death": ([KILL, WAIT], 0, KILLED),
    "an early exit": ([WAIT, "sys.exit(1)"], 1, "has exited, but the other hosts still need it."),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_a_failure_of_one_host_ends_all_with_one_line(fault, tmp_path):
    actions, culprit, said = FAULTS[fault]
    arguments = ["train", "config", "--data", "data", "--out", "run"]
    with hosts_running(PROGRAM, arguments, tmp_path, [{"FAULT": x} for x in actions]) as processes:
        assert "ready\n" in iter(processes[culprit].stdout.readline, "")
        deadline = time.monotonic() + 30
        codes = [process.wait(deadline - time.monotonic()) for process in processes]
    line = f"error: host {culprit} ({socket.gethostname()}) {said}\n"
    for host, action in enumerate(actions):
        log = (tmp_path / f"log{host}").read_text()
        if action == KILL:
            assert (codes[host], log) == (-signal.SIGKILL, "")
        elif action == "1 / 0":
            assert codes[host] == 1
            assert re.fullmatch(f"Traceback.*{re.escape(line)}", log, re.DOTALL)
        elif actions[0] == KILL:
            assert codes[host] == 1
            assert blames_the_lead(log), log
        else:
            assert (codes[host], log) == (1, line)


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

    def initialize():
        """Stands in for cluster detection, which gives a task the GPU of its local number."""
        for name in settings:
            jax.config.update(name, "0")

    monkeypatch.setattr(jax.distributed, "initialize", initialize)
    for name, value in (environment | {"MMCAP_COORDINATOR": "auto"}).items():
        monkeypatch.setenv(name, value)
    try:
        hosts.connect()
        assert [jax.config.values[name] for name in settings] == [visible, visible]
    finally:
        for name, value in before.items():
            jax.config.update(name, value)
