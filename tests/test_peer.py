"""The benchmark's PyTorch peer does the same work as mmcap."""

from dataclasses import replace

import jax
import numpy as np
import pytest
import torch
from flax.traverse_util import flatten_dict
from helpers import ROOT

SMALL = ["model.hidden=16", "train.batch_size=10", "train.buckets=[[8, 30]]"]
SIDES = ["pytorch", "pytorch" if torch.cuda.is_available() else "pytorch-onednn", "pytorch-graphs"]


@pytest.fixture(params=["mlm", "mat", "translator"])
def workload(request, tmp_path, monkeypatch):
    """Write a small workload with so many training captions, and give its work and config."""
    monkeypatch.syspath_prepend(ROOT / "scripts")
    from bench import workload, works

    def write(captions, *overrides):
        model = works.MODELS[request.param]
        model = replace(model, vocabulary=100, features=min(8, model.features))
        workload.write(tmp_path, model, {"train": captions, "val": 2, "test": 20})
        workload.prepare(tmp_path, model)
        clipping = ["train.clip_norm=1"] if request.param != "mlm" else []  # as in their recipes
        return works.Work("", request.param), model.load([*SMALL, *clipping, *overrides])

    return write


def as_torch(params):
    from bench.peer import weights

    flat = flatten_dict(jax.device_get(params), sep=".")
    return weights.as_torch({key: torch.tensor(np.array(x)) for key, x in flat.items()})


@pytest.mark.parametrize("side", SIDES)
def test_one_update_from_the_same_weights_is_the_same(side, workload, tmp_path, monkeypatch):
    from bench import ours, peer

    job = workload(10, "model.dropout=0", "data.mask_source=0")
    trainers, peers = [], []
    make_trainer, make_optimisers = ours._trainer, peer.train._optimisers
    monkeypatch.setattr(
        ours, "_trainer", lambda *x: trainers.append(make_trainer(*x)) or trainers[0]
    )
    our_epoch = ours.training("mmcap", *job, tmp_path)
    before = as_torch(trainers[0].state.params)

    monkeypatch.setattr(
        peer.train, "_optimisers", lambda *x: peers.append(x[0]) or make_optimisers(*x)
    )
    tokens, loss = our_epoch()
    assert peer.training(side, *job, tmp_path)() == (tokens, pytest.approx(loss, rel=1e-5))
    theirs = peers[0].state_dict()
    for name, after in as_torch(trainers[0].state.params).items():
        change = after - before[name]
        assert change.abs().max() > 0, name
        # Adam's first step is ill-conditioned for a single weight whose gradient is near zero.
        assert (theirs[name].cpu() - after).norm() < 1e-3 * change.norm(), name


def test_the_benchmark_fails_when_the_losses_disagree(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "scripts")
    from bench.compare import check_losses

    check_losses("mat", {"mmcap": 3.4, "pytorch": 3.5})
    for loss in (4.9, float("nan")):
        with pytest.raises(SystemExit, match="not do the same work"):
            check_losses("mat", {"mmcap": 3.4, "pytorch": loss})


def test_the_peer_decodes_to_the_same_captions(workload, tmp_path):
    from bench import ours, peer

    work, config = workload(400)
    ours.train_briefly(config, tmp_path)
    job = (replace(work, beam=config.decode.beam), config, tmp_path)
    expected = ours.decoding("mmcap", *job)()
    for side in SIDES[1:]:
        decode = peer.decoding(side, *job)
        assert decode() == decode() == expected, side


@pytest.mark.parametrize("workload", ["transformer"], indirect=True)
def test_ctranslate2_runs_the_same_transformer(workload, tmp_path):
    """Greedy search, since its beam search has another rule for stopping."""
    pytest.importorskip("ctranslate2")
    from bench import ctranslate, ours

    work, config = workload(400, "model.layers=2")
    ours.train_briefly(config, tmp_path)
    job = (replace(work, beam=1), config, tmp_path)
    count, texts = ours.decoding("mmcap", *job)()
    assert ctranslate.decoding("ctranslate2", *job)() == (count, texts)
    assert len(set(texts)) > 3
