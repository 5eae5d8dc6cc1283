"""The scripts in examples/, and the plugin among them."""

import json
import os
import re
import runpy
import subprocess
import sys

import jax
import numpy as np
import pytest
from flax.traverse_util import flatten_dict
from helpers import ROOT, TINY, as_arguments, invoke, raw, spawn

import mmcap
from mmcap import MmcapError, models

PLUGIN = ROOT / "examples/gated_mat.py"


@pytest.fixture
def run_example(monkeypatch, capsys):
    def run(name, *arguments):
        monkeypatch.setattr(sys, "argv", [name, *map(str, arguments)])
        variables = runpy.run_path(str(ROOT / "examples" / name))
        return variables, capsys.readouterr().out

    return run


def test_the_custom_loop_learns_on_two_devices_and_its_extra_loss_acts(run_example, data):
    def last_epoch(coverage):
        small = ["--hidden", 32, "--epochs", 8, "--learning-rate", 0.02, "--coverage", coverage]
        variables, printed = run_example("coverage_loss.py", data, *small)
        assert len(variables["params"]["embedding"].devices()) == 2
        return map(float, re.findall(r"coverage loss ([\d.]+).*CIDEr ([\d.]+)", printed)[-1])

    (plain_coverage, cider), (coverage, _) = last_epoch(0), last_epoch(1)
    assert cider > 500
    assert coverage < plain_coverage


def test_fine_tuning_changes_all_but_the_frozen_layers(run_example, trained, data, tmp_path):
    run, out = trained("mat/mat_adam"), tmp_path / "tuned"
    _, printed = run_example(
        "fine_tune.py", run, data, "--freeze", "embedding", "encoder", "--out", out
    )
    assert f"before: validation CIDEr {mmcap.evaluate(run, 'val')['cider']:.2f}" in printed
    before, after = (flatten_dict(mmcap.load(one).params, sep="/") for one in (run, out))
    unchanged = {name.split("/")[0] for name in before if (before[name] == after[name]).all()}
    assert unchanged == {"embedding", "encoder"}


@pytest.fixture(scope="module")
def gated(data, tmp_path_factory):
    out, keys = tmp_path_factory.mktemp("gated"), {"model.kind": "gated_mat", "model.gate_bias": 2}
    overrides = as_arguments(TINY | keys | {"train.max_epochs": 2, "train.buckets": [[3, 11]]})
    invoke("--plugin", PLUGIN, "train", "mat/mat_adam", "--data", data, "--out", out, *overrides)
    return out


def test_a_plugins_model_trains_evaluates_and_exports(gated, tmp_path):
    loaded = mmcap.load(gated)
    assert (type(loaded.module).__name__, loaded.module.gate_bias) == ("GatedMat", 2)
    assert 0 < abs(float(loaded.params["gate"]["bias"][0]) - 2) < 1
    scores = json.loads(invoke("--plugin", PLUGIN, "evaluate", gated, "--split", "val", "--json"))
    assert scores["cider"] == mmcap.inspect(gated)["run"]["best"]["val_cider"]
    invoke("--plugin", PLUGIN, "export", gated, "--out", tmp_path)
    search = jax.export.deserialize(bytearray((tmp_path / "search.jax").read_bytes()))
    dataset = loaded.dataset()
    (inputs,) = dataset.inputs("val")
    features = {name: raw(inputs[name], scaling) for name, scaling in dataset.scalings.items()}
    tokens = search.call(features | {"object_count": inputs["object_count"]})
    expected = [result["caption"] for result in mmcap.generate(gated, "val")]
    assert list(map(loaded.vocabulary.decode, tokens)) == expected


def test_a_model_from_scratch_learns_and_shows_its_attention(data, tmp_path):
    plugin, run = ("--plugin", ROOT / "examples/object_gru.py"), tmp_path / "run"
    keys = {"model.kind": "object_gru", "train.max_epochs": 8, "train.buckets": [[4, 11]]}
    invoke(
        *plugin, "train", "mat/mat_adam", "--data", data, "--out", run, *as_arguments(TINY | keys)
    )
    scores = json.loads(invoke(*plugin, "evaluate", run, "--split", "val", "--json"))
    assert scores["cider"] > 400
    for result in mmcap.generate(run, "val", beam=2, attention=True):
        weights = np.array(result["attention"])
        assert weights.shape == (len(result["words"]), len(result["objects"]) + 1)
        assert weights.sum(axis=1) == pytest.approx(1, abs=1e-4)


def test_without_its_plugin_a_run_is_refused_by_name(gated):
    done = spawn("evaluate", gated, "--split", "val")
    assert (done.returncode, done.stdout, done.stderr.count("\n")) == (1, "", 1)
    assert re.search("model.kind 'gated_mat'.*--plugin", done.stderr)


def test_an_installed_entry_point_provides_its_kind(gated, tmp_path):
    (folder := tmp_path / "gated-1.dist-info").mkdir()
    (folder / "METADATA").write_text("Name: gated\nVersion: 1\n")
    (folder / "entry_points.txt").write_text("[mmcap.models]\ngated_mat = gated_mat\n")
    paths = os.pathsep.join([str(tmp_path), str(PLUGIN.parent), *sys.path])
    program = "import mmcap, sys; print(type(mmcap.load(sys.argv[1]).module).__name__)"
    done = subprocess.run(
        [sys.executable, "-c", program, gated],
        env=os.environ | {"PYTHONPATH": paths},
        capture_output=True,
        text=True,
    )
    assert done.stdout == "GatedMat\n", done.stderr


def test_a_variant_cannot_take_the_name_of_another_model():
    with pytest.raises(MmcapError, match="'mat' is taken"):
        models.register(models.MatConfig)(type("Variant", (models.Mat,), {}))
    with pytest.raises(MmcapError, match="neither a"):
        invoke("--plugin", "no/such.py", "inspect", "captioner")
