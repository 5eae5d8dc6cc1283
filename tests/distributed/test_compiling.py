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
@pytest.mark.parametrize(
    "case",
    [
        "--model elliott/mlm --target h100 --devices 1 --precision bfloat16",
        *(
            pytest.param(
                f"--model {name} --target a100 --devices 8 --precision float32",
                marks=pytest.mark.slow,
            )
            for name in ("vlm/lora", "t5/lora")
        ),
    ],
)
def test_a_training_program_compiles_for_a_gpu(case, tmp_path):
    arguments = ["--program", "train", *case.split(), "--out", tmp_path / "out.jsonl"]
    done = subprocess.run(
        [ROOT / "scripts/compile", *arguments],
        env=os.environ | {"PYTHON": sys.executable},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stdout + done.stderr
    result = json.loads((tmp_path / "out.jsonl").read_text())
    assert result["faults"] == []
    assert result["kernels"] > 50
    assert result["scratch_bytes"] > 1e6


def configured(tmp_path, program=CACHED, **settings):
    """Run a program with mmcap's own cache in a temporary folder, and return what it prints."""
    environment = os.environ | {"XDG_CACHE_HOME": str(tmp_path)}
    del environment["JAX_COMPILATION_CACHE_DIR"]
    command = [sys.executable, "-c", program]
    return subprocess.run(
        command, env=environment | settings, capture_output=True, text=True, check=True
    )


def test_a_second_run_finds_its_program_and_survives_a_damaged_one(tmp_path):
    assert configured(tmp_path).stdout == "42 0\n"
    assert configured(tmp_path).stdout == "42 1\n"
    (entry,) = (tmp_path / "mmcap/xla").iterdir()
    entry.write_bytes(entry.read_bytes()[:50])
    assert configured(tmp_path).stdout == "42 0\n"


def test_the_cache_keeps_the_latest_entries_that_fit_in_a_gibibyte(tmp_path):
    (folder := tmp_path / "mmcap/xla").mkdir(parents=True)
    for name, used in (("old", 1), ("new", 3), ("newer", 4), ("middle", 2), ("empty", 5)):
        (path := folder / f"{name}-cache").touch()
        os.truncate(path, 0 if name == "empty" else 400 << 20)  # which takes no room on the disk
        os.utime(path, (used, used))
    configured(tmp_path, "import mmcap; mmcap.configure()")
    assert {path.name for path in folder.iterdir()} == {"new-cache", "newer-cache"}


def test_a_home_that_cannot_take_a_cache_is_no_fault(tmp_path):
    (tmp_path / "mmcap").write_text("Not even root can make a folder here.")
    done = configured(tmp_path)
    assert (done.stdout, done.stderr) == ("42 0\n", "")


@pytest.mark.parametrize("where", ["environment", "code"])
def test_configure_keeps_a_users_own_settings(where, tmp_path):
    own = {
        "jax_compilation_cache_dir": str(tmp_path / "mine"),
        "jax_persistent_cache_min_compile_time_secs": 1.0 if where == "environment" else 7.0,
        "jax_persistent_cache_enable_xla_caches": "all",
    }
    in_code = own if where == "code" else {}
    variables = {name.upper(): str(value) for name, value in own.items() if name not in in_code}
    program = f"""
import jax, json, mmcap
for name, value in {in_code!r}.items():
    jax.config.update(name, value)
mmcap.configure()
print(json.dumps({{name: jax.config.values[name] for name in {list(own)!r}}}))
"""
    assert json.loads(configured(tmp_path, program, **variables).stdout) == own


@pytest.mark.parametrize("folder", [None, "shared"])
def test_several_hosts_use_only_a_cache_that_the_user_names(folder, tmp_path, monkeypatch):
    program = "import jax, mmcap; mmcap.configure(); print(jax.config.jax_compilation_cache_dir)"
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("JAX_COMPILATION_CACHE_DIR")
    environment = {"JAX_COMPILATION_CACHE_DIR": folder} if folder else {}
    environment["JAX_NUM_CPU_DEVICES"] = "1"  # the greetings of two would interleave
    with hosts_running(program, [], tmp_path, [environment] * 2) as hosts:
        assert all(str(folder) in host.stdout.read().splitlines() for host in hosts)
