"""The product as it is installed and run: the wheel, the demo, the API and the benchmark."""

import json
import os
import re
import subprocess
import sys
import zipfile
from dataclasses import replace

import pytest
from helpers import ROOT, contents

import mmcap
from mmcap.config.effects import flatten
from mmcap.config.keys import Config
from mmcap.config.models import ElliottConfig, MatConfig, TranslatorConfig


def test_the_demo_from_a_wheel_writes_captions_that_fit_their_scenes(tmp_path):
    build = [
        sys.executable,
        "-m",
        "hatchling",
        "build",
        "--target",
        "wheel",
        "--directory",
        tmp_path,
    ]
    subprocess.run(build, cwd=ROOT, check=True, capture_output=True)
    zipfile.ZipFile(next(tmp_path.glob("*.whl"))).extractall(tmp_path / "site")
    program = "import mmcap; print(mmcap.__file__); import mmcap.__main__"
    done = subprocess.run(
        [sys.executable, "-c", program, "demo", "--out", "out"],
        cwd=tmp_path,
        env=os.environ | {"PYTHONPATH": str(tmp_path / "site"), "PATH": "", "XLA_FLAGS": ""},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr
    assert done.stdout.startswith(str(tmp_path / "site"))
    assert len(re.findall("the model says", done.stdout)) == 6
    for folder in ("checkpoints", "mmcap/reports/page"):
        packed = tmp_path / "site/mmcap" / folder.removeprefix("mmcap/")
        assert contents(packed) == contents(ROOT / folder)
    assert not re.search(r"^(WARNING|[IWE]\d{4} )", done.stderr, re.MULTILINE)
    for run, lang in (("mlm", "en"), ("mat_adam", "de")):
        captions = json.loads((tmp_path / "out" / run / "captions-test.json").read_text())
        truth = (tmp_path / f"out/scenes/task1/raw/test.{lang}").read_text().lower().splitlines()
        right = [
            result["caption"] + "." == line for result, line in zip(captions, truth, strict=True)
        ]
        assert sum(right) >= 0.9 * len(right)


@pytest.mark.parametrize("work", ["mlm", "mat"])
def test_the_benchmarks_peer_learns_and_decodes_as_mmcap_does(work, tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "scripts")
    from bench import ours, peer, workload, works

    model = replace(works.MODELS[work], vocabulary=100, features=8)
    small = ["model.hidden=16", "train.batch_size=10", "train.buckets=[[8, 30]]"]
    config = model.load([*small, "train.clip_norm=1"])
    workload.write(tmp_path, model, {"train": 400, "val": 2, "test": 20})
    workload.prepare(tmp_path, model)
    job = (works.WORKS[work], config, tmp_path)
    (tokens, loss), *others = (
        side.training(name, *job)()
        for side, name in ((ours, "mmcap"), (peer, "pytorch"), (peer, "pytorch-onednn"))
    )
    assert others[0] == (tokens, pytest.approx(loss, rel=0.1))
    assert others[1] == pytest.approx(others[0], rel=1e-4)
    ours.train_briefly(config, tmp_path)
    job = (works.WORKS["beam" if work == "mat" else "greedy"], config, tmp_path)
    assert ours.decoding("mmcap", *job)() == peer.decoding("pytorch-onednn", *job)()


@pytest.mark.slow
def test_the_benchmark_runs_where_tensorflow_is_absent(tmp_path):
    (tmp_path / "sitecustomize.py").write_text("import sys; sys.modules['tensorflow'] = None")
    python = tmp_path / "python"
    python.write_text(f'#!/bin/sh\nPYTHONPATH="$PYTHONPATH:{tmp_path}" exec {sys.executable} "$@"')
    python.chmod(0o755)
    small = ["--works", "mlm", "--rounds", "1", "--captions", "30", "--images", "1"]
    done = subprocess.run(
        [ROOT / "scripts/benchmark", *small, "model.hidden=8", "--out", tmp_path / "out.json"],
        env=os.environ | {"PYTHON": str(python)},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr
    sides = json.loads((tmp_path / "out.json").read_text())["works"]["mlm"]["sides"]
    assert all(f"| {side} " in done.stdout for side in sides)
    assert sides["mmcap"]["last_loss"] == pytest.approx(sides["pytorch"]["last_loss"], rel=0.02)


def test_the_manual_names_every_public_function_and_config_key():
    api, keys = ((ROOT / "docs" / name).read_text() for name in ("api.md", "config.md"))
    for name in mmcap.__all__:
        assert getattr(mmcap, name)
        assert f"`{name}" in api
    for model in (ElliottConfig(), MatConfig(), TranslatorConfig()):
        assert [key for key in flatten(Config(model=model)) if f"`{key}`" not in keys] == []
