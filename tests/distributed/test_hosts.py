"""Two processes under jax.distributed, on loopback, with two devices each."""

import json
import signal
from contextlib import ExitStack

import jax
import pytest
from cluster import hosts_running
from helpers import SIZES, TINY, last_state, metrics_of
from numpy.testing import assert_allclose

import mmcap
from mmcap import MmcapError
from mmcap.distributed import hosts

CONFIG = "elliott/mlm_to_mlm"
OVERRIDES = TINY | {"model.dropout": 0, "train.max_epochs": 2, "train.optimizer": "sgd"}
OVERRIDES |= {"data.target": "de", "train.buckets": [[1, 12]]}
PROGRAM = f"""
import json, os, signal, sys, mmcap
from mmcap.data.batches import SplitInputs
from mmcap.data.feed import Feed

data, run = sys.argv[1:]
if os.environ["MMCAP_HOST_ID"] == os.environ["SIGNALLED"]:
    chunks = Feed.chunks
    Feed.chunks = lambda *arguments: signal.raise_signal(signal.SIGTERM) or chunks(*arguments)
mmcap.train({CONFIG!r}, data, run, {OVERRIDES!r})
read, gather = [], SplitInputs.gather
SplitInputs.gather = lambda me, row, *a, **k: read.append(row.tolist()) or gather(me, row, *a, **k)
scores = mmcap.evaluate(run, "test", metrics=["cider"], out=run + ".json")
try:
    mmcap.generate(run, "test", run + ".json/below a file")
except mmcap.MmcapError as error:
    print(json.dumps(dict(scores=scores, read=read[-1], error=str(error))))
"""


@pytest.fixture
def start(data, tmp_path):
    with ExitStack() as stack:
        yield lambda signalled: stack.enter_context(
            hosts_running(
                PROGRAM, [data, tmp_path / "run"], tmp_path, [{"SIGNALLED": signalled}] * 2
            )
        )


def test_two_hosts_train_stop_resume_and_evaluate_as_one_does(start, data, tmp_path):
    run, log, (lead, other) = tmp_path / "run", tmp_path / "log0", start(signalled="1")
    assert lead.wait(300) == -signal.SIGTERM, log.read_text()
    assert other.wait(120)
    assert "at step 16. The same command resumes it" in log.read_text()

    printed = [process.communicate(timeout=300)[0] for process in start(signalled="")]
    assert all("scores" in text for text in printed), log.read_text()
    first, second = (json.loads(text[text.index('{"scores') :]) for text in printed)
    assert "resuming" in log.read_text()
    assert "epoch" not in (tmp_path / "log1").read_text()

    mmcap.train(CONFIG, data, alone := tmp_path / "alone", OVERRIDES)
    for part in (".", "source"):
        states = last_state(run / part), last_state(alone / part)
        jax.tree.map(lambda a, b: assert_allclose(a, b, atol=1e-5), *states)
        assert metrics_of(run / part) == [
            pytest.approx(line, rel=1e-4) for line in metrics_of(alone / part)
        ]
    assert first["scores"] == second["scores"] == mmcap.evaluate(alone, "test", metrics=["cider"])
    assert json.loads((tmp_path / "run.json").read_text()) == mmcap.generate(alone, "test")
    assert first["read"] + second["read"] == [*range(SIZES["test"]), *[-1] * 11]  # padded to 32
    assert "run.json" in first["error"] == second["error"]


def test_json_is_all_that_a_host_prints_on_stdout(tmp_path):
    with hosts_running("import mmcap.__main__", ["doctor", "--json"], tmp_path) as processes:
        printed = [process.communicate(timeout=300)[0] for process in processes]
    for facts in map(json.loads, printed):
        assert facts["hosts"] == 2
        assert facts["checks"] and all(check["passed"] for check in facts["checks"])


def test_the_host_that_is_named_the_lead_writes_the_outputs(trained, tmp_path):
    """On a TPU slice, the worker on which a user looks for them need not be process 0."""
    program = "import os; os.chdir(os.environ['DISK']); import mmcap.__main__"
    disks = [tmp_path / name for name in ("other", "lead")]
    for disk in disks:
        disk.mkdir()
    environments = [{"DISK": str(disk), "MMCAP_LEAD": str(n)} for n, disk in enumerate(disks)]
    run = trained("elliott/mlm")
    arguments = ["generate", run, "--split", "val", "--out", "captions.json"]
    with hosts_running(program, arguments, tmp_path, environments) as processes:
        assert [one.wait(300) for one in processes] == [0, 0], (tmp_path / "log1").read_text()
    assert not list(disks[0].iterdir())
    assert json.loads((disks[1] / "captions.json").read_text()) == mmcap.generate(run, "val")


def test_a_coordinator_needs_the_number_of_hosts(monkeypatch):
    monkeypatch.setenv("MMCAP_COORDINATOR", "127.0.0.1:1")
    with pytest.raises(MmcapError, match="MMCAP_HOSTS ''"):
        hosts.connect()
