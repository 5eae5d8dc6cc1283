"""Choosing, averaging and packing checkpoints."""

import json

import jax
import numpy as np
import pytest
from helpers import TINY, invoke, metrics_of
from numpy.testing import assert_allclose

import mmcap
from mmcap import MmcapError
from mmcap.runs.run import Run

KEEPING = TINY | {"data.target": "de", "train.max_epochs": 4, "train.keep_epochs": 3}


@pytest.fixture(scope="module")
def run(data, tmp_path_factory):
    mmcap.train("elliott/mlm", data, out := tmp_path_factory.mktemp("keeping"), KEEPING)
    return out


def test_each_kept_checkpoint_repeats_its_epochs_validation(run):
    arguments = ("evaluate", run, "--split", "val", "--checkpoint", "all")
    rows, lines = json.loads(invoke(*arguments, "--json")), metrics_of(run)[1:]
    assert [(x["epoch"], x["perplexity"]) for x in rows] == [
        (x["epoch"], x["val_perplexity"]) for x in lines
    ]
    assert [line.split()[0] for line in invoke(*arguments).splitlines()[:4]] == ["epoch", *"234"]
    for checkpoint, row in ((2, rows[0]), ("3", rows[1]), ("last", rows[2])):
        assert {"epoch": row["epoch"]} | mmcap.evaluate(run, "val", checkpoint=checkpoint) == row
        assert f"|epoch:{row['epoch']}" in row["signature"]


def test_every_command_uses_the_chosen_checkpoint(run, data, scenes, tmp_path):
    early = [result["caption"] for result in mmcap.generate(run, "test", checkpoint=2)]
    assert early != [result["caption"] for result in mmcap.generate(run, "test", checkpoint=4)]
    features = np.load(scenes / "features.npy")[-21:]
    assert mmcap.load(run, checkpoint=2).caption(features) == early
    invoke("export", run, "--out", tmp_path / "export", "--checkpoint", 2)
    search = jax.export.deserialize(bytearray((tmp_path / "export/search.jax").read_bytes()))
    assert list(map(Run(run).vocabulary.decode, search.call({"image": features}))) == early
    forced = mmcap.logprob(run, scenes / "task1/raw/val.de", "val", checkpoint=2)
    mean = sum(x["logprob"] for x in forced) / sum(len(x["tokens"]) for x in forced)
    assert np.exp(-mean) == pytest.approx(metrics_of(run)[1]["val_perplexity"])
    assert mmcap.inspect(run, checkpoint=2)["run"]["weights_from"] == [2]
    invoke("pack", run, "--out", tmp_path / "packed", "--checkpoint", 2)
    halves = jax.tree.map(np.float16, mmcap.load(run, checkpoint=2).params)
    jax.tree.map(assert_allclose, mmcap.load(tmp_path / "packed").params, halves)
    brief = KEEPING | {"train.max_epochs": 1}
    mmcap.train("elliott/mlm", data, tmp_path / "tuned", brief, init=run, checkpoint=2)
    start = Run(tmp_path / "tuned").checkpoints.params(0)
    jax.tree.map(assert_allclose, start, mmcap.load(run, checkpoint=2).params)
    for call in (mmcap.translate, mmcap.caption):
        with pytest.raises(MmcapError, match="no checkpoint of epoch 1, only of 2, 3, 4"):
            call(["a"], model=run, checkpoint=1)


@pytest.mark.parametrize(
    ("option", "epochs"), [((), (2, 3, 4)), (("--last", 2), (3, 4)), (("--epochs", "4,2"), (2, 4))]
)
def test_an_average_is_the_mean_of_its_checkpoints(run, tmp_path, option, epochs):
    invoke("average", run, "--out", tmp_path, *option)
    each = [mmcap.load(run, checkpoint=epoch).params for epoch in epochs]
    mean = jax.tree.map(lambda *x: np.mean(x, axis=0), *each)
    jax.tree.map(lambda a, b: assert_allclose(a, b, atol=1e-6), mmcap.load(tmp_path).params, mean)
    assert f"|epoch:{'+'.join(map(str, epochs))}" in mmcap.evaluate(tmp_path, "val")["signature"]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda run, out: mmcap.average(run, out, last=4), "no checkpoint of epoch 1"),
        (lambda run, out: mmcap.average(run, out, epochs=[3]), "at least two"),
        (lambda run, out: mmcap.pack(run, run), "exists"),
        (lambda run, out: mmcap.pack(run, out, checkpoint="all"), "best, last or an epoch"),
        (lambda run, out: mmcap.load("captioner", checkpoint="last"), "is packed"),
        (lambda run, out: mmcap.evaluate(run, "val", checkpoint="all", out=out), "neither --out"),
    ],
)
def test_a_checkpoint_that_cannot_be_had_is_named(run, tmp_path, call, message):
    with pytest.raises(MmcapError, match=message):
        call(run, tmp_path / "out")
    assert not list(tmp_path.iterdir())
