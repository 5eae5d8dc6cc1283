"""The benchmark's PyTorch peer does the same work as mmcap."""

from dataclasses import replace

import jax
import numpy as np
import pytest
import torch
from flax.traverse_util import flatten_dict
from helpers import ROOT

SMALL = ["model.hidden=16", "train.batch_size=10", "train.buckets=[[8, 30]]"]
LAYERS = {
    "project_image": "image",
    "project_item": "item",
    "layers_0": "lstm",
    "input_kernel": "weight_ih_l0",
    "state_kernel": "weight_hh_l0",
    "bias": "bias_ih_l0",
    "kernel": "weight",
    "embedding": "embedding.weight",
    "output_kernel": "output.weight",
    "output_bias": "output.bias",
    "score": "score.weight",
    "initial_state": "start",
}


@pytest.fixture(params=["mlm", "mat"])
def workload(request, tmp_path, monkeypatch):
    """Write a small workload with so many training captions, and give its work and config."""
    monkeypatch.syspath_prepend(ROOT / "scripts")
    from bench import workload, works

    def write(captions, *overrides):
        model = replace(works.MODELS[request.param], vocabulary=100, features=8)
        workload.write(tmp_path, model, {"train": captions, "val": 2, "test": 20})
        workload.prepare(tmp_path, model)
        clipping = ["train.clip_norm=1"] if request.param == "mat" else []  # only its recipe clips
        return works.WORKS[request.param], model.load([*SMALL, *clipping, *overrides])

    return write


def as_torch(params):
    """mmcap's parameters under the names, and in the layout, of the peer's."""
    named = {}
    for path, x in flatten_dict(jax.device_get(params)).items():
        if path[-1] in ("kernel", "input_kernel", "state_kernel", "score"):
            x = x.T
        if path[-1] == "initial_state":
            x = x.reshape(2, 1, 1, -1)
        named[".".join(LAYERS.get(part, part) for part in path)] = torch.tensor(np.array(x))
    return named


@pytest.mark.parametrize("side", ["pytorch", "pytorch-onednn", "pytorch-graphs"])
def test_one_update_from_the_same_weights_is_the_same(side, workload, tmp_path, monkeypatch):
    from bench import ours, peer

    job, trainers, peers = workload(10, "model.dropout=0", "data.normalize=false"), [], []
    make_trainer, make_optimisers = ours._trainer, peer.train._optimisers
    monkeypatch.setattr(
        ours, "_trainer", lambda *x: trainers.append(make_trainer(*x)) or trainers[0]
    )
    our_epoch = ours.training("mmcap", *job, tmp_path)
    before = as_torch(trainers[0].state.params)

    def from_our_weights(model, config):
        for name, weight in model.named_parameters():
            if "bias_hh" in name:  # PyTorch's LSTM has a second bias, which is held at zero
                weight.data.zero_()
                weight.register_hook(torch.zeros_like)
            else:
                weight.data.copy_(before[name])
        peers.append(model)
        return make_optimisers(model, config)

    monkeypatch.setattr(peer.train, "_optimisers", from_our_weights)
    tokens, loss = our_epoch()
    assert peer.training(side, *job, tmp_path)() == (tokens, pytest.approx(loss, rel=1e-5))
    theirs = peers[0].state_dict()
    for name, after in as_torch(trainers[0].state.params).items():
        change = after - before[name]
        assert change.abs().max() > 0, name
        # Adam's first step is ill-conditioned for a single weight whose gradient is near zero.
        assert (theirs[name] - after).norm() < 1e-3 * change.norm(), name


def test_the_peer_decodes_to_the_same_captions(workload, tmp_path):
    from bench import ours, peer, works

    work, config = workload(400)
    ours.train_briefly(config, tmp_path)
    job = (works.WORKS["beam" if work.model == "mat" else "greedy"], config, tmp_path)
    expected = ours.decoding("mmcap", *job)()
    for side in ("pytorch-onednn", "pytorch-graphs"):
        decode = peer.decoding(side, *job)
        assert decode() == decode() == expected, side
