"""Two hosts without a shared folder, and an S3 server on loopback."""

import os
import shutil
import signal
import socket
import subprocess
import sys
import time
from contextlib import suppress

import jax
import pytest
from cluster import blames_the_lead, free_port, hosts_running
from helpers import TINY, contents, last_state, metrics_of
from numpy.testing import assert_array_equal

s3fs = pytest.importorskip("s3fs")
pytest.importorskip("moto")

OVERRIDES = TINY | {"data.target": "de", "train.max_epochs": 3, "train.buckets": [[1, 12]]}
PROGRAM = f"""
import os, sys, mmcap
from mmcap.base.remote import Remote

def upload_all_but_one(remote, names, folder, upload=Remote.upload):
    if any(name.startswith("checkpoints/48/") for name in names):
        upload(remote, sorted(names)[1:], folder)
        os.kill(os.getpid(), 9)
    upload(remote, names, folder)

if sys.argv[1] == "kill":
    Remote.upload = upload_all_but_one
for run in sys.argv[2:]:
    mmcap.train("elliott/mlm", "s3://bucket/data", run, {OVERRIDES!r})
    print(mmcap.evaluate(run, "test", metrics=["cider"]))
"""


@pytest.fixture
def store(monkeypatch):
    """An S3 server with an empty bucket. No client may look anywhere else for it, or for keys."""
    port = free_port()
    for name in list(os.environ):
        if name.startswith(("AWS_", "FSSPEC_")) or "_proxy" in name.lower():
            monkeypatch.delenv(name)
    for name, value in {
        "AWS_ENDPOINT_URL": f"http://127.0.0.1:{port}",
        "AWS_ACCESS_KEY_ID": "dummy",
        "AWS_SECRET_ACCESS_KEY": "dummy",
        "AWS_DEFAULT_REGION": "us-east-1",
        "AWS_EC2_METADATA_DISABLED": "true",
        "AWS_CONFIG_FILE": os.devnull,
        "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
        "FSSPEC_S3_ENDPOINT_URL": f"http://127.0.0.1:{port}",
    }.items():
        monkeypatch.setenv(name, value)
    command = [sys.executable, "-m", "moto.server", "-H", "127.0.0.1", "-p", str(port)]
    with subprocess.Popen(command, stderr=subprocess.DEVNULL) as server:
        try:
            while server.poll() is None:
                with suppress(OSError), socket.create_connection(("127.0.0.1", port)):
                    break
                time.sleep(0.1)
            client = s3fs.S3FileSystem(
                endpoint_url=f"http://127.0.0.1:{port}", use_listings_cache=False
            )
            client.mkdir("bucket")
            yield client
        finally:
            server.kill()


def test_hosts_killed_in_an_upload_resume_on_empty_disks_as_if_unbroken(store, data, tmp_path):
    for name, content in contents(data).items():
        store.pipe_file(f"bucket/data/{name}", content)
    store.pipe_file("bucket/data/", b"")  # as a web console marks a folder
    disks = [{"MMCAP_MIRROR": str(tmp_path / "disks" / host)} for host in "01"]
    logs = tmp_path / "log0", tmp_path / "log1"

    with hosts_running(PROGRAM, ["kill", "s3://bucket/run"], tmp_path, disks) as (lead, other):
        assert lead.wait(300) == -signal.SIGKILL, logs[0].read_text()
        assert other.wait(30) == 1
    assert blames_the_lead(logs[1].read_text())
    partial = store.find("bucket/run/checkpoints/48")
    assert len(partial) > 10
    shutil.rmtree(tmp_path / "disks")

    runs = ["s3://bucket/run", "s3://bucket/unbroken"]
    with hosts_running(PROGRAM, ["go", *runs], tmp_path, disks) as processes:
        printed = [process.communicate(timeout=300)[0] for process in processes]
        assert [process.returncode for process in processes] == [0, 0], logs[0].read_text()
    assert "after epoch 1" in logs[0].read_text()
    assert "damaged" not in logs[0].read_text()
    scores = [line for text in printed for line in text.splitlines() if "cider" in line]
    assert scores == [scores[0]] * 4

    for name in ("run", "unbroken"):
        store.get(f"bucket/{name}/", f"{tmp_path}/copy/{name}/", recursive=True)
    run, unbroken = tmp_path / "copy/run", tmp_path / "copy/unbroken"
    assert len(metrics_of(run)) == 3
    assert metrics_of(run) == metrics_of(unbroken)
    jax.tree.map(assert_array_equal, last_state(run), last_state(unbroken))
    left = set(partial) & set(store.find("bucket/run"))
    assert not [name for name in left if "/d/" in name or name.endswith(".incomplete")]
