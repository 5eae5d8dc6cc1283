import json
import subprocess
import sys

import jax
import numpy as np
import pytest
from helpers import invoke, own_inputs, raw

import mmcap
from mmcap.data.store import Store
from mmcap.runs.run import Run

PROGRAM = """
import sys
for name in ("mmcap", "flax", "optax", "orbax", "tensorflow"):
    sys.modules[name] = None  # so that importing it fails
import json, pathlib, jax, numpy

for folder in map(pathlib.Path, sys.argv[1:]):
    search = jax.export.deserialize(bytearray((folder / "search.jax").read_bytes()))
    words = json.loads((folder / "export.json").read_text())["tokens"]
    inputs, rows = numpy.load(folder / "in.npz"), []
    for part in (slice(1), slice(1, None)):
        rows += search.call({name: array[part] for name, array in inputs.items()}).tolist()
    print(json.dumps([" ".join(words[n] for n in row if n > 3) for row in rows]))
"""


def test_jax_alone_runs_an_export_to_the_same_captions_at_any_batch_size(trained, data, tmp_path):
    split, expected = Store(data).split("test"), []
    image = split.arrays["image"][split.rows].astype(np.float32)
    for name, config, beam in (("mat", "mat/mat_adam", 3), ("transfer", "elliott/mlm_to_lm", 1)):
        run = mmcap.load(trained(config))
        assert "image: float32[batch, " in invoke(
            "export", run.name, "--out", tmp_path / name, "--beam", beam
        )
        if run.source:
            ids = [run.source.vocabulary.encode(own[0])[:-1] for own in split.captions("en")]
            inputs = {"source": np.int32([row + [0] * (12 - len(row)) for row in ids])}
        else:
            inputs = own_inputs(run, split).gather(np.arange(len(split)), 8)
            del inputs["index"]
            inputs["objects"] = raw(inputs["objects"], run.metadata.scalings["objects"])
        np.savez(tmp_path / name / "in.npz", **inputs | {"image": image})
        expected.append([x["caption"] for x in mmcap.generate(run, "test", beam=beam)])
    done = subprocess.run(
        [sys.executable, "-c", PROGRAM, tmp_path / "mat", tmp_path / "transfer"],
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr
    assert list(map(json.loads, done.stdout.splitlines())) == expected
    assert all(len(set(captions)) > 1 for captions in expected)


def test_an_export_can_return_the_scores_that_generate_gives(trained, data, tmp_path):
    run, split = trained("elliott/mlm"), Store(data).split("test")
    invoke("export", run, "--out", tmp_path, "--beam", 2, "--no-repeat", 2, "--scores")
    search = jax.export.deserialize(bytearray((tmp_path / "search.jax").read_bytes()))
    found = search.call({"image": split.arrays["image"][split.rows].astype(np.float32)})
    expected = [x["n_best"][0] for x in mmcap.generate(run, "test", beam=2, no_repeat=2, n_best=1)]
    captions = list(map(Run(run).vocabulary.decode, found["tokens"].tolist()))
    assert captions == [x["caption"] for x in expected]
    assert found["scores"].tolist() == pytest.approx([x["score"] for x in expected], abs=1e-5)
