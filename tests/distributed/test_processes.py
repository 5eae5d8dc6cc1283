"""What shows only across processes: kills, device counts, imports and exit codes."""

import json
import shutil
import signal
import subprocess
import sys
import time

import jax
import pytest
from helpers import TINY, as_arguments, command, last_state, metrics_of, spawn
from numpy.testing import assert_allclose, assert_array_equal

import mmcap
from mmcap.runs.run import Run


def kill_when(arguments, condition, how=signal.SIGKILL):
    with subprocess.Popen(command(*arguments), stderr=subprocess.PIPE, text=True) as process:
        while not condition():
            assert process.poll() is None, "the run ended before the moment to kill it"
            time.sleep(0.002)
        process.send_signal(how)
        said = process.communicate()[1]
    assert process.returncode == -how
    return said


def test_a_run_killed_again_and_again_ends_as_an_unbroken_one(trained, data, tmp_path):
    run = tmp_path / "run"
    overrides = TINY | {"data.target": "de"}
    arguments = [
        "train",
        "elliott/mlm_to_lm",
        "--data",
        data,
        "--out",
        run,
        *as_arguments(overrides),
    ]
    moments = [
        lambda: list(run.glob("source/checkpoints/48*tmp*")),  # in the source model's second save
        (run / "checkpoints/24").exists,  # between a checkpoint and its line of metrics
        lambda: len((run / "metrics.jsonl").read_text().splitlines()) >= 2,  # in an epoch
    ]
    for moment in moments:
        kill_when(arguments, moment)
    said = kill_when(arguments, (run / "checkpoints/72").exists, signal.SIGTERM)
    assert f"at step {Run(run).checkpoints.resume().step}. The same command resumes it" in said
    kill_when(arguments, (run / "checkpoints/96").exists)  # while an old checkpoint is deleted
    saved = Run(run).checkpoints.history()
    mmcap.train("elliott/mlm_to_lm", data, run, overrides)

    unbroken = trained("elliott/mlm_to_lm")
    for part in (".", "source"):
        assert metrics_of(run / part) == metrics_of(unbroken / part)
        jax.tree.map(assert_array_equal, last_state(run / part), last_state(unbroken / part))
    assert Run(run).checkpoints.history()[: len(saved)] == saved  # timings too: none was repeated
    assert not list(run.rglob("*tmp*"))


WITHOUT_FLOCK = """
import errno, fcntl, pathlib, signal, sys
from unittest.mock import Mock
fcntl.flock = Mock(side_effect=OSError(errno.ENOSYS, "Function not implemented"))
from mmcap.cli import main
from mmcap.training import loop

name, run = sys.argv.pop(1), pathlib.Path(sys.argv[-1])
usual = getattr(loop, name)

def signalled(*arguments):
    assert (run / ".lock").exists()
    signal.raise_signal(signal.SIGTERM)
    return usual(*arguments)

setattr(loop, name, signalled)
main()
"""


@pytest.mark.parametrize(("moment", "steps"), [("training_data", []), ("train_epoch", [1])])
def test_sigterm_leaves_no_lock_on_a_file_system_without_flock(data, tmp_path, moment, steps):
    overrides = as_arguments(TINY | {"data.target": "de"})
    arguments = [moment, "train", "elliott/mlm", *overrides, "--data", data, "--out", tmp_path]
    done = subprocess.run(
        [sys.executable, "-c", WITHOUT_FLOCK, *arguments], capture_output=True, text=True
    )
    assert done.returncode == -signal.SIGTERM, done.stderr
    assert Run(tmp_path).checkpoints.steps() == steps
    assert not (tmp_path / ".lock").exists()


def test_one_device_trains_as_two_do_without_dropout(data, tmp_path):
    overrides = TINY | {"model.dropout": 0, "train.max_epochs": 1, "train.optimizer": "sgd"}
    mmcap.train("elliott/mlm", data, tmp_path / "two", overrides)
    arguments = ["--data", data, "--out", tmp_path / "one", *as_arguments(overrides)]
    done = spawn("train", "elliott/mlm", *arguments, JAX_NUM_CPU_DEVICES="1")
    assert done.returncode == 0, done.stderr
    states = last_state(tmp_path / "one"), last_state(tmp_path / "two")
    jax.tree.map(lambda one, two: assert_allclose(one, two, atol=1e-5), *states)


def test_a_moved_run_loads_on_another_number_of_devices(trained, tmp_path):
    original = trained("elliott/mlm_to_lm")
    moved = shutil.copytree(original, tmp_path / "ein Ordner/run")
    expected = mmcap.evaluate(original, "test")
    hidden = original.rename(original.with_name("hidden"))
    try:
        done = spawn("evaluate", moved, "--split", "test", "--json", JAX_NUM_CPU_DEVICES="3")
    finally:
        hidden.rename(original)
    scores = json.loads(done.stdout)
    assert scores.pop("perplexity") == pytest.approx(expected.pop("perplexity"), rel=1e-5)
    assert scores == expected


def imported_by(program):
    """The top-level packages that a program loads."""
    report = "import atexit, sys; atexit.register(lambda: print(*sys.modules, file=sys.stderr))"
    done = subprocess.run(
        [sys.executable, "-c", f"{report}\n{program}"], capture_output=True, text=True, check=True
    )
    return {name.split(".")[0] for name in done.stderr.split()}


def test_help_imports_neither_jax_nor_tensorflow():
    modules = imported_by("sys.argv[1:] = ['--help']; import mmcap.__main__")
    assert "typer" in modules
    assert not modules & {"jax", "tensorflow"}


def test_models_the_step_and_decoding_import_without_the_heavy_libraries():
    modules = imported_by(
        "import mmcap.training.epoch, mmcap.training.setup, mmcap.decoding.decoder"
    )
    assert "jax" in modules
    assert not modules & {"tensorflow", "tensorflow_datasets", "pycocoevalcap", "torch"}


def test_a_mistake_ends_in_one_line_and_no_output(tmp_path):
    done = spawn("prepare", "flikr", tmp_path, "--out", tmp_path / "out")
    assert (done.returncode, done.stdout) == (1, "")
    assert done.stderr == "error: unknown format 'flikr'. Did you mean flickr?\n"
    assert not list(tmp_path.iterdir())
