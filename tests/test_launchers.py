"""The launchers, against stand-ins for Slurm, gcloud and mmcap."""

import os
import subprocess

import pytest
from formats import write
from helpers import ROOT

ARGUMENTS = ["train", "my config's $HOME; x", "train.buckets=[[1, 2]]"]
PROGRAMS = {
    ".venv/bin/mmcap": 'printf "%s\\n" "$MMCAP_COORDINATOR $MMCAP_HOSTS $MMCAP_HOST_ID" "$@"',
    "scripts/setup": "true",
    "bin/scontrol": "echo node1; echo node2",
    "bin/srun": 'SLURM_PROCID=1 "$@"',
    "bin/gcloud": 'for last; do :; done; bash -c "$last"',
}


@pytest.mark.parametrize(("name", "hosts"), [("slurm", "node1:20007 2 1"), ("tpu", "auto  ")])
def test_a_launcher_names_the_hosts_and_passes_arguments_as_they_are(name, hosts, tmp_path):
    for path, body in PROGRAMS.items():
        write(tmp_path / path, ["#!/bin/sh", body]).chmod(0o755)
    job = {"JOB_NODELIST": "node[1-2]", "JOB_ID": 7, "JOB_NUM_NODES": 2, "SUBMIT_DIR": tmp_path}
    environment = {f"SLURM_{key}": str(value) for key, value in job.items()}
    place = ["name", "zone", tmp_path] if name == "tpu" else []
    printed = subprocess.check_output(
        [ROOT / "scripts/launch" / name, *place, *ARGUMENTS],
        env=environment | {"PATH": f"{tmp_path / 'bin'}:{os.environ['PATH']}"},
        text=True,
    )
    assert printed.splitlines() == [hosts, *ARGUMENTS]
