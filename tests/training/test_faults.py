"""Whatever goes wrong, nothing that was finished is lost."""

import json
import os
import re
import resource
import shutil
import signal
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import formats
import jax
import numpy as np
import pytest
from helpers import TINY, as_arguments, contents, last_state, metrics_of
from numpy.testing import assert_array_equal

import mmcap
from mmcap import MmcapError
from mmcap.data.store import Store
from mmcap.runs.run import Run
from mmcap.training import dispatch, loop

CONFIG, GERMAN = "elliott/mlm", TINY | {"data.target": "de"}
STEPS = 24  # in an epoch


@pytest.fixture
def run(trained, tmp_path):
    return shutil.copytree(trained(CONFIG), tmp_path / "run")


def assert_ends_as_unbroken(run, data, trained):
    mmcap.train(CONFIG, data, run, GERMAN)
    assert metrics_of(run) == metrics_of(trained(CONFIG))
    jax.tree.map(assert_array_equal, last_state(run), last_state(trained(CONFIG)))


def after_step(monkeypatch, number, action):
    """Have `action` look at, and replace, the state after that many steps."""
    make_steps = dispatch.make_steps

    def spying(*arguments):
        def update(*inputs):
            state = make_steps(*arguments)(*inputs)
            return (action(state) or state) if int(state.step) == number else state

        return update

    monkeypatch.setattr(dispatch, "make_steps", spying)


@pytest.mark.parametrize("step", [5, 2 * STEPS, 2 * STEPS + 7])
def test_ctrl_c_saves_that_very_step_and_then_exits(data, trained, tmp_path, monkeypatch, step):
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job ignores it
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        after_step(patch, step, lambda _: signal.raise_signal(signal.SIGINT))
        mmcap.train(CONFIG, data, tmp_path, GERMAN)
    assert Run(tmp_path).checkpoints.resume().step == step
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler
    assert_ends_as_unbroken(tmp_path, data, trained)
    assert len(list((tmp_path / "checkpoints").iterdir())) <= 3


def test_a_crash_loses_at_most_ten_minutes(data, trained, tmp_path, monkeypatch):
    clock, make_steps = SimpleNamespace(minutes=0), dispatch.make_steps

    def a_minute_each(*arguments):
        def update(*inputs):
            clock.minutes += 1
            if clock.minutes == STEPS + 23:
                raise MemoryError
            return make_steps(*arguments)(*inputs)

        return update

    with monkeypatch.context() as patch, pytest.raises(MemoryError):
        patch.setattr(dispatch, "make_steps", a_minute_each)
        patch.setattr(loop, "time", SimpleNamespace(monotonic=lambda: 60 * clock.minutes))
        mmcap.train(CONFIG, data, tmp_path, GERMAN)
    assert sorted(Run(tmp_path).checkpoints.steps()) == [STEPS, STEPS + 10, STEPS + 20]
    assert_ends_as_unbroken(tmp_path, data, trained)


def test_a_loss_that_is_not_finite_stops_at_the_last_good_state(
    data, trained, tmp_path, monkeypatch
):
    def poison(state):
        return state._replace(params=jax.tree.map(lambda x: x * np.float32("nan"), state.params))

    with monkeypatch.context() as patch, pytest.raises(MmcapError, match="diverged in epoch 3"):
        after_step(patch, 2 * STEPS + 3, poison)
        mmcap.train(CONFIG, data, tmp_path, GERMAN)
    assert metrics_of(tmp_path) == metrics_of(trained(CONFIG))[:2]
    assert_ends_as_unbroken(tmp_path, data, trained)


def without_space(function):
    """The kernel refuses to let any file grow past 1 kB while `function` runs."""

    def limited(*arguments, **options):
        before = resource.getrlimit(resource.RLIMIT_FSIZE)
        resource.setrlimit(resource.RLIMIT_FSIZE, (1000, before[1]))
        try:
            return function(*arguments, **options)
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, before)

    return limited


def test_a_full_disk_is_one_error_and_keeps_the_saved_epochs(data, trained, tmp_path):
    mmcap.train(CONFIG, data, tmp_path, GERMAN | {"train.max_epochs": 2})
    program = (
        "from test_faults import without_space; from mmcap.cli import main\n"
        "from mmcap.runs.checkpoints import Checkpoints\n"
        "Checkpoints.save = without_space(Checkpoints.save); main()"
    )
    arguments = ["train", CONFIG, "--data", data, "--out", tmp_path, *as_arguments(GERMAN)]
    done = subprocess.run(
        [sys.executable, "-c", program, *arguments],
        cwd=Path(__file__).parent,
        env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 1
    assert "Traceback" not in done.stderr
    assert re.match("error: cannot save .*File too large", done.stderr.splitlines()[-1])
    assert len(Run(tmp_path).checkpoints.history()) == 2
    assert_ends_as_unbroken(tmp_path, data, trained)


def test_a_full_disk_keeps_the_old_data_set(data, scenes, tmp_path):
    out = shutil.copytree(data, tmp_path / "data")
    with pytest.raises(OSError, match="File too large"):
        without_space(mmcap.prepare)("multi30k", scenes, out, overwrite=True)
    assert list(tmp_path.iterdir()) == [out]
    assert contents(out) == contents(data)


def test_a_kill_during_prepare_keeps_the_old_data_set(data, scenes, tmp_path):
    out = shutil.copytree(data, tmp_path / "data")
    program = (
        "import os, sys, mmcap, mmcap.ingest.store_writer as writer\n"
        "writer._Appender.finish = lambda _: os.kill(os.getpid(), 9)\n"
        "mmcap.prepare('multi30k', *sys.argv[1:], features=sys.argv[1], overwrite=True)"
    )
    assert subprocess.run([sys.executable, "-c", program, scenes, out]).returncode == -9
    assert contents(out) == contents(data)
    assert list(mmcap.prepare("multi30k", scenes, out, overwrite=True)["arrays"]) == []


def test_ctrl_c_between_the_two_renames_puts_the_old_data_set_back(
    data, scenes, tmp_path, monkeypatch
):
    out, replace = shutil.copytree(data, tmp_path / "data"), Path.replace

    def interrupted(path, target):
        if target == out:
            raise KeyboardInterrupt
        return replace(path, target)

    monkeypatch.setattr(Path, "replace", interrupted)
    with pytest.raises(KeyboardInterrupt):
        mmcap.prepare("multi30k", scenes, out, overwrite=True)
    assert contents(out) == contents(data)


def largest_file(folder):
    return max((f for f in folder.rglob("*") if f.is_file()), key=lambda f: f.stat().st_size)


def flip_a_bit(folder):
    content = bytearray((file := largest_file(folder)).read_bytes())
    content[len(content) // 2] ^= 1
    file.write_bytes(content)


DAMAGE = {
    "a flipped bit": lambda folder: flip_a_bit(folder / "params"),
    "a cut optimiser": lambda folder: largest_file(folder / "optimizer").write_bytes(b""),
    "an edited history": lambda folder: formats.write(
        folder / "progress/metadata",
        (folder / "progress/metadata").read_text().replace("0.02", "0.2"),
    ),
    "all files empty": lambda folder: [f.write_text("") for f in folder.rglob("*") if f.is_file()],
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_a_damaged_latest_checkpoint_is_passed_over_and_kept(run, data, trained, capsys, damage):
    DAMAGE[damage](run / f"checkpoints/{5 * STEPS}")
    assert_ends_as_unbroken(run, data, trained)
    assert f"Falling back to the checkpoint of step {4 * STEPS}" in capsys.readouterr().err
    assert (run / f"checkpoints/damaged-{5 * STEPS}-1").is_dir()


def test_evaluation_falls_back_to_the_best_epoch_that_is_whole(data, tmp_path, capsys):
    # Late in training, rounding decides which epoch is best. The second surely beats the first.
    run = tmp_path / "run"
    mmcap.train("elliott/mlm", data, run, TINY | {"data.target": "de", "train.max_epochs": 2})
    *earlier, best = (line for line in metrics_of(run) if line["best"])
    assert best["epoch"] == 2
    flip_a_bit(run / f"checkpoints/{best['step']}/params")
    scores = mmcap.evaluate(run, "val")
    assert scores["perplexity"] == pytest.approx(earlier[-1]["val_perplexity"])
    assert "Falling back" in capsys.readouterr().err
    for folder in run.glob("checkpoints/*/params"):
        shutil.rmtree(folder)
    with pytest.raises(MmcapError, match=r"is damaged.*no other can stand in"):
        mmcap.evaluate(run, "val")


def edit_json(path, **changes):
    formats.write(path, json.loads(path.read_text()) | changes)


@pytest.mark.parametrize(
    ("file", "changes", "message"),
    [
        ("run.json", {"version": 99, "data": None}, "version 99.*Upgrade"),
        ("run.json", {"widths": {"image": "wide"}}, r"widths\.image"),
        ("run.json", {"widths": {}}, "do not belong together"),
        ("vocabulary.json", {"words": ["ein"]}, "do not belong together"),
    ],
)
def test_a_run_that_is_newer_or_was_edited_is_refused_and_left_alone(run, file, changes, message):
    edit_json(run / file, **changes)
    before = contents(run)
    with pytest.raises(MmcapError, match=message):
        mmcap.evaluate(run, "val")
    assert contents(run) == before


@pytest.mark.parametrize("name", ["metrics.jsonl", "checkpoints", "cache", "config.yaml"])
def test_a_link_in_a_run_is_not_followed(run, data, tmp_path, name):
    outside = formats.write(tmp_path / "outside/mine", "mine")
    if (run / name).exists():
        (run / name).rename(tmp_path / "moved")
    (run / name).symlink_to(outside if "." in name else outside.parent)
    with pytest.raises(MmcapError, match=f"{name} is a link"):
        mmcap.train(CONFIG, data, run, GERMAN | {"train.max_epochs": 6})
    assert contents(outside.parent) == {Path("mine"): b"mine"}


class Trap:
    """Unpickling this makes a folder."""

    def __init__(self, path):
        self.path = str(path)

    def __reduce__(self):
        return os.mkdir, (self.path,)


def test_a_data_set_runs_no_pickle_and_names_no_file(data, tmp_path):
    copy = shutil.copytree(data, tmp_path / "data")
    arrays = Store(copy).manifest["arrays"]
    edit_json(copy / "manifest.json", arrays=arrays | {"../outside": arrays["image"]})
    assert Store(copy).arrays.keys() == arrays.keys()
    np.save(copy / "image.npy", np.array([Trap(tmp_path / "sprung")]))
    with pytest.raises(MmcapError, match=r"image\.npy is damaged"):
        Store(copy)
    (copy / "image.npy").unlink()
    (copy / "image.npy").symlink_to(data / "image.npy")
    with pytest.raises(MmcapError, match="is a link"):
        Store(copy)
    assert not (tmp_path / "sprung").exists()


def test_a_runs_files_run_no_code_and_name_no_other_config(trained, data, tmp_path):
    run, sprung = shutil.copytree(trained("elliott/mlm_to_lm"), tmp_path / "run"), tmp_path / "x"
    expected, config = mmcap.generate(run, "test"), (run / "config.yaml").read_text()
    assert "elliott/mlm" in config
    formats.write(run / "config.yaml", config.replace("elliott/mlm", str(tmp_path / "absent")))
    for file in run.rglob("_CHECKPOINT_METADATA"):
        edit_json(file, item_handlers=dict.fromkeys(("params", "progress"), "this.Handler"))
    before = contents(data)
    assert mmcap.generate(run, "test") == expected
    assert "this" not in sys.modules
    assert contents(data) == before
    for line in (f"seed: !!python/object/apply:os.mkdir [{sprung}]", "base: elliott/mlm"):
        formats.write(run / "config.yaml", config.replace("seed: 0", line))
        with pytest.raises(MmcapError, match=r"not valid YAML|unknown key 'base'"):
            Run(run)
    assert not sprung.exists()


def test_cached_source_vectors_that_are_no_array_are_computed_again(trained, data, tmp_path):
    run = shutil.copytree(trained("elliott/mlm_to_lm"), tmp_path / "run")
    cache = run / "cache/source-vectors-val.npy"
    expected = np.load(cache)
    np.save(cache, np.array([Trap(tmp_path / "sprung")]))
    mmcap.train("elliott/mlm_to_lm", data, run, GERMAN | {"train.max_epochs": 6})
    assert_array_equal(np.load(cache), expected)
    assert not (tmp_path / "sprung").exists()
