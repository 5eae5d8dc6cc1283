"""The launchers, against stand-ins for Slurm, gcloud and mmcap."""

import os
import subprocess

import pytest
from formats import write
from helpers import ROOT

ARGUMENTS = ["my config's $HOME; x", "train.buckets=[[1, 2]]"]
SETTINGS = "$JAX_PLATFORMS $MMCAP_COORDINATOR $MMCAP_HOSTS $MMCAP_HOST_ID $MMCAP_LEAD"
PROGRAMS = {
    ".venv/bin/mmcap": f'echo {SETTINGS}; printf "%s\\n" "$@"',
    "scripts/setup": 'echo "$PYTHON"',
    "bin/scontrol": "echo node1; echo node2",
    "bin/srun": 'echo "$SRUN_CPUS_PER_TASK CPUs"; SLURM_PROCID=1 "$@"',
    "bin/hostname": 'echo "machine-$WORKER"',
    "bin/gcloud": """for last; do :; done
        if [ "$9" = all ]; then workers="1 0"; else workers=$9; fi
        for worker in $workers; do WORKER=$worker env -u PYTHON bash -c "$last"; done""",
}


@pytest.mark.parametrize(
    ("name", "command", "expected"),
    [
        ("slurm", "train", [["8 CPUs", "cuda node1:20007 2 1"]]),
        ("tpu", "train", [["python3.12", "tpu auto 0"], ["python3.12", "tpu auto 1"]]),
        ("tpu", "prepare", [["python3.12", "cpu"]]),
    ],
)
def test_a_launcher_names_the_hosts_and_passes_arguments_as_they_are(
    name, command, expected, tmp_path
):
    for path, body in PROGRAMS.items():
        write(tmp_path / path, ["#!/bin/sh", body]).chmod(0o755)
    job = {"JOB_NODELIST": "node[1-2]", "JOB_ID": 7, "JOB_NUM_NODES": 2, "SUBMIT_DIR": tmp_path}
    environment = {f"SLURM_{key}": str(value) for key, value in job.items()}
    place = ["name", "zone", tmp_path] if name == "tpu" else []
    printed = subprocess.check_output(
        [ROOT / "scripts/launch" / name, *place, command, *ARGUMENTS],
        env=environment
        | {"PATH": f"{tmp_path / 'bin'}:{os.environ['PATH']}", "PYTHON": "python3.12"},
        text=True,
    )
    assert printed.splitlines() == [x for host in expected for x in (*host, command, *ARGUMENTS)]
