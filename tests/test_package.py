"""The product as it is installed and run: the wheel, the demo, the API and the benchmark."""

import json
import os
import re
import subprocess
import sys
import zipfile

import pytest
from helpers import ROOT

import mmcap
from mmcap.config import Config, ElliottConfig, MatConfig, flatten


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
        env=os.environ | {"PYTHONPATH": str(tmp_path / "site"), "PATH": ""},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr
    assert done.stdout.startswith(str(tmp_path / "site"))
    assert len(re.findall("the model says", done.stdout)) == 6
    assert not re.search(r"^(WARNING|[IWE]\d{4} )", done.stderr, re.MULTILINE)
    for run, lang in (("mlm", "en"), ("mat_adam", "de")):
        captions = json.loads((tmp_path / "out" / run / "captions-test.json").read_text())
        truth = (tmp_path / f"out/scenes/task1/raw/test.{lang}").read_text().lower().splitlines()
        right = [
            result["caption"] + "." == line for result, line in zip(captions, truth, strict=True)
        ]
        assert sum(right) >= 0.9 * len(right)


def test_the_benchmark_trains_both_sides_on_the_same_work():
    done = subprocess.run(
        [ROOT / "scripts/benchmark", "--rounds", "1", "--captions", "100", "--json"],
        env=os.environ | {"PYTHON": sys.executable},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr
    ours, peer = json.loads(done.stdout)["sides"].values()
    assert ours["last_loss"] == pytest.approx(peer["last_loss"], rel=0.02)


def test_the_manual_names_every_public_function_and_config_key():
    api, keys = ((ROOT / "docs" / name).read_text() for name in ("api.md", "config.md"))
    for name in mmcap.__all__:
        assert getattr(mmcap, name)
        assert f"`{name}" in api
    for model in (ElliottConfig(), MatConfig()):
        assert [key for key in flatten(Config(model=model)) if f"`{key}`" not in keys] == []
