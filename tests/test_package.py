"""The product as it is installed and run: the wheel, the demo, the API and the benchmark."""

import ast
import json
import os
import re
import subprocess
import sys
import zipfile
from importlib.metadata import distributions

import pytest
from helpers import ROOT, contents

import mmcap


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    """A folder in which the wheel is unpacked, as an installer would."""
    folder = tmp_path_factory.mktemp("wheel")
    build = [sys.executable, "-m", "hatchling", "build", "--target", "wheel", "--directory", folder]
    subprocess.run(build, cwd=ROOT, check=True, capture_output=True)
    zipfile.ZipFile(next(folder.glob("*.whl"))).extractall(folder / "site")
    return folder / "site"


def test_the_wheel_declares_and_carries_the_terms_of_its_weights(site):
    (wheel,) = distributions(path=[str(site)])
    assert list(site.glob("mmcap/checkpoints/*/weights.safetensors"))
    code, models = wheel.metadata["License-Expression"].split(" AND ")
    assert wheel.metadata.get_all("License-File") == ["LICENSE", "LICENSE-MODELS"]
    assert wheel.read_text("licenses/LICENSE").startswith(f"{code} License")
    terms = wheel.read_text("licenses/LICENSE-MODELS")
    assert models.startswith("LicenseRef-") and models in terms
    assert "non-commercial research and education only" in terms
    assert not [name for name in wheel.requires if name.startswith("pillow-heif")]  # it is GPL


def test_nothing_imports_the_private_modules_of_jax():
    for path in (ROOT / "mmcap").rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_bytes())):
            if isinstance(node, ast.Import | ast.ImportFrom):
                assert not re.search(r"\bjax\b.*\b_src\b", ast.unparse(node)), path


def test_the_minimal_loop_trains_each_model_from_a_wheel(site, scenes, tmp_path):
    objects = scenes / "objects.npz"
    mmcap.prepare("multi30k", scenes, tmp_path / "work/flickr8k", features=scenes, objects=objects)
    script = (ROOT / "examples/minimal_loop.py").read_text()
    script += """
untrained = model.init(jax.random.key(0), first)["params"]
after, before = (jax.jit(loss)(x, first, jax.random.key(0)) for x in (params, untrained))
print(len(captions), after / before)
"""
    scripts = [
        script.replace("models.Mat", f"models.{x}") for x in ("Mat", "Elliott", "Translator")
    ]
    done = subprocess.run(
        [sys.executable, "-c", "\n".join([*scripts, "print(data.__file__)"])],
        cwd=tmp_path,
        env=os.environ | {"PYTHONPATH": str(site), "JAX_NUMPY_RANK_PROMOTION": "allow"},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr
    *lines, origin = done.stdout.splitlines()
    assert origin.startswith(str(site))
    assert len(lines) == 6
    assert float(lines[0]) > 0  # MAT's CIDEr
    for count, share_of_loss in map(str.split, lines[1::2]):
        assert int(count) == 20
        assert float(share_of_loss) < 0.9


def test_own_weights_become_a_run_from_a_wheel(site, scenes, tmp_path):
    """The manual's loop and its two programs on `Model`, and then the commands on the saved run."""
    objects = scenes / "objects.npz"
    mmcap.prepare("multi30k", scenes, tmp_path / "work/flickr8k", features=scenes, objects=objects)
    blocks = re.findall(r"```python\n(.*?)```", (ROOT / "docs/library.md").read_text(), re.DOTALL)
    script = re.sub(r".*photo\.jpg.*", "", "\n".join(blocks[:3]))  # that line needs a download
    script += """
run = "work/from-my-loop"
print(mmcap.evaluate(run, "val", metrics="cider", beam=3)["cider"])
assert mmcap.generate(run, "test") == results
mmcap.report(run, "report.html", metrics="cider")
mmcap.export(run, "exported")
keys = {"model.hidden": 64, "train.max_epochs": 1, "decode.beam": 1}
mmcap.train("mat/mat_adam", "work/flickr8k", "tuned", keys, init=run)
print(mmcap.__file__)
"""
    done = subprocess.run(
        [sys.executable, "-c", script],
        cwd=tmp_path,
        env=os.environ | {"PYTHONPATH": str(site), "JAX_NUMPY_RANK_PROMOTION": "allow"},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr
    loop, model, translation, saved, origin = done.stdout.splitlines()
    assert float(loop) == pytest.approx(float(model)) == float(saved) > 0
    assert "Hund" in translation
    assert origin.startswith(str(site))


def test_the_demo_from_a_wheel_writes_captions_that_fit_their_scenes(site, tmp_path):
    program = "import mmcap; print(mmcap.__file__); import mmcap.__main__"
    done = subprocess.run(
        [sys.executable, "-c", program, "demo", "--out", "out"],
        cwd=tmp_path,
        env=os.environ | {"PYTHONPATH": str(site), "PATH": "", "XLA_FLAGS": ""},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr
    assert done.stdout.startswith(str(site))
    assert len(re.findall("the model says", done.stdout)) == 6
    for folder in ("checkpoints", "mmcap/studies/report/page"):
        packed = site / "mmcap" / folder.removeprefix("mmcap/")
        assert contents(packed) == contents(ROOT / folder)
    assert not re.search(r"^(WARNING|[IWE]\d{4} )", done.stderr, re.MULTILINE)
    for run, lang in (("mlm", "en"), ("mat_adam", "de")):
        captions = json.loads((tmp_path / "out" / run / "captions-test.json").read_text())
        truth = (tmp_path / f"out/scenes/task1/raw/test.{lang}").read_text().lower().splitlines()
        right = [
            result["caption"] + "." == line for result, line in zip(captions, truth, strict=True)
        ]
        assert sum(right) >= 0.9 * len(right)


def test_the_kernels_agree_with_their_definitions_under_xlas_normal_optimisations(tmp_path):
    done = subprocess.run(
        [sys.executable, "-m", "pytest", "tests/kernels", "-q", "--basetemp", tmp_path],
        cwd=ROOT,
        env=os.environ | {"MMCAP_TEST_OPTIMISED": "1"},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stdout


@pytest.mark.slow
def test_the_benchmark_times_the_host_in_each_way_of_feeding(tmp_path):
    small = "--works host --rounds 1 --host-images 900 model.hidden=8"
    done = subprocess.run(
        [ROOT / "scripts/benchmark", *small.split(), "--out", tmp_path / "out.json"],
        env=os.environ | {"PYTHON": sys.executable},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr
    work = json.loads((tmp_path / "out.json").read_text())["works"]["host"]
    assert list(work["sides"]) == ["mmcap", "streamed", "step-by-step"]
    assert work["per_round"] >= 900 * 5 / 64
    assert done.stdout.count("ms a step") == 3
