"""Compiling for accelerators without one, and the cache of compiled programs."""

import json
import os
import subprocess
import sys

import jax
import numpy as np
import pytest
from cluster import hosts_running
from helpers import ROOT, random_model

from mmcap.base import compile_cache
from mmcap.config.keys import TrainConfig
from mmcap.decoding import DecodeOptions, decode
from mmcap.training.step import Settings, TrainState, make_optimizer, make_step

COMPILER = ROOT / ".venv/compiler"
CACHED = """
import jax, mmcap
mmcap.configure()
hits = []
jax.monitoring.register_event_listener(lambda event, **_: hits.append(event.endswith("cache_hits")))
print(int(jax.jit(lambda x: x * 6)(7)), sum(hits))
"""


@pytest.fixture
def faults_in(monkeypatch):
    """The checks of `scripts/compile` on a function that is lowered for a platform."""
    monkeypatch.syspath_prepend(ROOT / "scripts")
    from aot import cases, compiler

    def check(program, platform, precision, function, *arguments):
        lowered = jax.export.export(jax.jit(function), platforms=[platform])(*arguments)
        case = cases.Case(program, "", platform, jax.device_count(), precision, 1)
        return compiler.faults_in(lowered.mlir_module(), case)

    return check


def training_step(name, precision):
    model, params, batch = random_model(name)
    config = TrainConfig(optimizer="sgd", precision=precision)
    state = TrainState(params, make_optimizer(config).init(params), np.int32(0), np.float32(0))
    return make_step(model, config), state, Settings(np.uint32(0), np.float32(1)), batch


@pytest.mark.parametrize(
    ("name", "platform", "precision"),
    [
        ("elliott/mlm", "cuda", "default"),
        ("mat/mat", "tpu", "bfloat16"),
        ("translator/multimodal", "cuda", "float32"),
    ],
)
def test_a_step_keeps_its_precision_and_has_no_barrier(name, platform, precision, faults_in):
    assert faults_in("train", platform, precision, *training_step(name, precision)) == []


def test_those_checks_notice_a_barrier_and_rounding(faults_in):
    assert faults_in("train", "cpu", "float32", *training_step("elliott/mlm", "default")) == [
        "it has an optimisation barrier",
        "it lets the device round a float32 matmul",
    ]


@pytest.mark.parametrize("precision", ["float32", "default"])
def test_a_search_keeps_its_precision(precision, faults_in):
    model, params, batch = random_model("mat/mat")
    options = DecodeOptions(beam=2, precision=precision)
    search = lambda params, batch: decode(model, params, batch, options)  # noqa: E731
    assert faults_in("beam", "tpu", precision, search, params, batch) == []


def test_the_precision_default_leaves_the_users_own_setting(faults_in):
    with jax.default_matmul_precision("highest"):
        found = faults_in("train", "cuda", "default", *training_step("elliott/mlm", "default"))
    assert found == ["it does not leave the precision to JAX"]


@pytest.mark.skipif(not COMPILER.exists(), reason="run scripts/setup-compiler")
def test_the_smallest_training_program_compiles_for_an_h100(tmp_path):
    case = "--program train --model elliott/mlm --target h100 --devices 1 --precision bfloat16"
    done = subprocess.run(
        [ROOT / "scripts/compile", *case.split(), "--out", tmp_path / "out.jsonl"],
        env=os.environ | {"PYTHON": sys.executable},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stdout + done.stderr
    result = json.loads((tmp_path / "out.jsonl").read_text())
    assert result["faults"] == []
    assert result["kernels"] > 50
    assert result["scratch_bytes"] > 1e6


def test_a_damaged_entry_of_the_cache_is_replaced(tmp_path):
    def run():
        done = subprocess.run(
            [sys.executable, "-c", CACHED],
            env=os.environ | {"JAX_COMPILATION_CACHE_DIR": str(tmp_path)},
            capture_output=True,
            text=True,
        )
        assert done.stderr == ""
        return done.stdout.split()

    assert run() == ["42", "0"]
    for entry in compile_cache.entries(tmp_path):
        entry.write_bytes(entry.read_bytes()[:50])
    assert run() == ["42", "0"]
    assert run() == ["42", "1"]


@pytest.fixture
def settings(monkeypatch, tmp_path):
    """Record what `turn_on` would set, with mmcap's own cache in a temporary folder."""
    values = jax.config.values | {"jax_compilation_cache_dir": None}
    monkeypatch.setattr(type(jax.config), "values", values)
    monkeypatch.setattr(jax.config, "update", values.__setitem__)
    monkeypatch.setattr(compile_cache, "user_cache_path", lambda name: tmp_path)
    return values


def test_the_cache_keeps_the_latest_entries_that_fit_its_limit(settings, tmp_path, monkeypatch):
    monkeypatch.setattr(compile_cache, "LIMIT", 250)
    (tmp_path / "xla").mkdir()
    for name, used in (("old", 1), ("new", 3), ("newer", 4), ("middle", 2)):
        (tmp_path / f"xla/{name}-cache").write_bytes(bytes(100))
        os.utime(tmp_path / f"xla/{name}-cache", (used, used))
    compile_cache.turn_on()
    assert {path.name for path in (tmp_path / "xla").iterdir()} == {"new-cache", "newer-cache"}


def test_nothing_is_written_to_a_cache_that_cannot_take_it(settings, tmp_path):
    (tmp_path / "xla").write_text("Not even root can make a folder here.")
    compile_cache.turn_on()
    assert settings["jax_persistent_cache_min_compile_time_secs"] == float("inf")
    assert settings["jax_persistent_cache_enable_xla_caches"] == "none"


@pytest.mark.parametrize(("folders", "is_on"), [("aa", True), ("ab", False)])
def test_hosts_use_the_cache_only_if_they_share_it(folders, is_on, tmp_path):
    program = "import jax, mmcap; mmcap.configure(); print(jax.config.jax_enable_compilation_cache)"
    environments = [{"JAX_COMPILATION_CACHE_DIR": str(tmp_path / name)} for name in folders]
    with hosts_running(program, [], tmp_path, environments) as hosts:
        assert [host.stdout.read().split()[-1] for host in hosts] == [str(is_on)] * 2
    assert ("cache is off" in (tmp_path / "log0").read_text()) != is_on
