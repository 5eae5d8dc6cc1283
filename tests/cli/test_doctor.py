"""`mmcap doctor`, and commands on a machine whose accelerator is missing or taken."""

import json
import os
import subprocess
import sys

import jax
import pytest
from formats import write
from helpers import ROOT, invoke, spawn

import mmcap
from mmcap import MmcapError
from mmcap.cli import self_check

# What a machine with JAX, Flax and PyTorch need not have for `scripts/check-gpu`.
ABSENT = (
    "h5py jinja2 matplotlib pi_heif pyarrow pycocoevalcap sacremoses sklearn tensorboardX "
    "tensorflow tensorflow_datasets transformers"
)


def test_it_describes_the_installation_and_passes_its_checks():
    printed = invoke("doctor")
    assert f"jax {jax.__version__}" in printed
    assert "devices: 2 × cpu" in printed
    assert jax.config.jax_compilation_cache_dir in printed
    assert printed.count(": ok; error") == 5


def test_a_device_that_rounds_fails_the_checks_of_float32(monkeypatch):
    def rounded(params):
        return jax.tree.map(lambda x: jax.lax.reduce_precision(x, 8, 10), params)  # to TF32

    placed, decode = self_check.placed, self_check.decode
    monkeypatch.setattr(self_check, "placed", lambda params, *rest: placed(rounded(params), *rest))
    monkeypatch.setattr(
        self_check, "decode", lambda model, params, *a, **k: decode(model, rounded(params), *a, **k)
    )
    with pytest.raises(MmcapError, match=r"disagree.*gradient in float32.*beam search"):
        invoke("doctor")


@pytest.mark.parametrize(("vendor", "warns"), [("0x10de", True), ("0x8086", False)])
def test_an_nvidia_card_that_jax_does_not_use_draws_a_warning(vendor, warns, tmp_path, monkeypatch):
    write(tmp_path / "sys/bus/pci/devices/0/vendor", vendor)
    write(tmp_path / "sys/bus/pci/devices/0/class", "0x030200")
    monkeypatch.setattr(self_check, "_ROOT", tmp_path)
    warnings = mmcap.doctor(numerics=False)["warnings"]
    assert any("has an NVIDIA card" in warning for warning in warnings) == warns


def test_a_missing_gpu_is_one_clear_error_and_inspect_needs_none(trained):
    run = trained("elliott/mlm")
    done = spawn("evaluate", run, "--split", "val", JAX_PLATFORMS="cuda")
    assert done.returncode == 1
    assert done.stderr.startswith("error: JAX cannot start with JAX_PLATFORMS=cuda")
    assert len(done.stderr.splitlines()) == 1
    done = spawn("inspect", run, JAX_PLATFORMS="cuda")
    assert done.returncode == 0, done.stderr


@pytest.mark.slow
def test_the_check_of_a_gpu_needs_few_packages(tmp_path):
    """It runs on the CPU here, with a tiny model."""
    absent = f"import sys; sys.modules.update(dict.fromkeys({ABSENT.split()}))"
    write(tmp_path / "sitecustomize.py", absent)
    small = "--works mlm,greedy --rounds 1 --captions 30 --images 1 model.hidden=8"
    done = subprocess.run(
        [ROOT / "scripts/check-gpu", "--out", tmp_path / "out.json", *small.split()],
        env=os.environ | {"PYTHON": sys.executable, "PYTHONPATH": str(tmp_path)},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr
    assert "beam search: ok" in done.stdout
    works = json.loads((tmp_path / "out.json").read_text())["works"]
    assert all(f"| {side} " in done.stdout for side in works["mlm"]["sides"])
    assert works["greedy"]["sides"]["pytorch"]["same_captions"] == 1
